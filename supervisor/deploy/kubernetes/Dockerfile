# From the checkout's top folder:
#   docker build -f supervisor/deploy/kubernetes/Dockerfile -t humanwork-sandbox:0.1.0 .
ARG BASE=debian:12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
COPY . /source
RUN sed -n 's/\\$//; /==/p' /source/requirements.lock >/pins.txt \
    && python3 -m venv /opt/humanwork-sandbox \
    && /opt/humanwork-sandbox/bin/pip install --no-cache-dir -c /pins.txt '/source[battery]'

FROM ${BASE}
# Sandboxes see this image's /usr, so add what your runtimes need. For browser_action, that is
# chromium-headless-shell and fonts-dejavu-core.
ARG RUNTIME_PACKAGES=""
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates iproute2 libseccomp2 netbase openssh-client python3 ${RUNTIME_PACKAGES} \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /opt/humanwork-sandbox /opt/humanwork-sandbox
COPY supervisor/deploy/kubernetes/hw-node /usr/local/bin/hw-node
ENV PATH=/opt/humanwork-sandbox/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
RUN chmod 755 /usr/local/bin/hw-node && hw-battery overlay /opt/humanwork-battery
USER 8787:8787
