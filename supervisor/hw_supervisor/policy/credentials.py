"""Which of the manifest's credentials a dispatch gets."""

from hw_spec.credentials import Credential
from hw_spec.dispatch import Dispatch, Network
from hw_spec.egress import EgressPolicy
from hw_spec.manifest import Manifest
from hw_spec.reasons import Reason
from hw_spec.text import quoted, suggest
from hw_supervisor.policy.endings import Ending


def granted(dispatch: Dispatch, manifest: Manifest, network: Network, egress: EgressPolicy) -> dict[str, Credential]:
    """In the dispatch's order. Another org's credential is denied in the same words as one that does not exist."""
    own = {name: each for name, each in manifest.credentials.items() if dispatch.org_id in each.orgs}
    asked = dispatch.credentials or []
    for name in asked:
        if name not in own:
            advice = suggest(name, own) if own else "only the operator can add one, or add the org to its orgs"
            raise _denied(f"the org {quoted(dispatch.org_id)} has no credential {quoted(name)}; {advice}")
        if network != "proxy-only":
            raise _denied("the egress proxy adds them, so pass network='proxy-only' too.")
        if not any(map(egress.may_reach, own[name].hosts)):
            advice = f"The operator must add {quoted(own[name].hosts[0])} there."
            raise _denied(f"this runtime's egress.hosts has none of the hosts of {quoted(name)}. {advice}")
    return {name: own[name] for name in asked}


def _denied(message: str) -> Ending:
    return Ending(Reason.CREDENTIAL_NOT_ALLOWED, f"credentials: {message}")
