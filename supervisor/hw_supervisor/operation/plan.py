"""Step 2: work out how the sandbox is built, and what it will be asked. This step only computes."""

from hw_supervisor.operation.values import Admitted, Planned


def plan(admitted: Admitted) -> Planned:
    """The profile (policy/profile.py) is fixed at the launch. The call (policy/shell_call.py) is sent at the gate."""
    terms = admitted.terms
    access = admitted.kind.folder_use.access(terms.writes_store)
    profile = admitted.catalog.profile_for(terms.runtime_name, terms.caps.limits, access)
    return Planned(admitted, profile, admitted.kind.call(terms))
