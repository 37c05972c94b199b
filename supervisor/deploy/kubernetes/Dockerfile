# From the checkout's top folder, after `./dev test -s deb`:
#   docker build -f supervisor/deploy/kubernetes/Dockerfile -t humanwork-sandbox:0.2.0 .
ARG BASE=debian:12-slim
FROM ${BASE}

# Sandboxes see this image's /usr, so add what your runtimes need. For browser_action, that is
# chromium-headless-shell and fonts-dejavu-core.
ARG RUNTIME_PACKAGES=""
COPY dist/humanwork-sandbox_*.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        /tmp/humanwork-sandbox_*.deb systemd-standalone-sysusers mount netbase ${RUNTIME_PACKAGES} \
    && apt-get clean && rm -r /var/lib/apt/lists/* /tmp/*.deb
ENV PATH=/usr/lib/humanwork-sandbox/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
RUN install /usr/share/humanwork-sandbox/kubernetes/hw-node /usr/local/bin/
USER 8787:8787
