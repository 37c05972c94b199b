"""Most dispatches ask for the same as the one before, and are granted the same."""

from hw_spec.dispatch import Dispatch
from hw_spec.manifest import Manifest
from hw_supervisor.policy import admission
from hw_supervisor.policy.admission import Terms

#: The terms of an operation depend on none of these. Every other field is in the key, also one that is added later.
_OWN = {"run_id", "op_id", "nonce", "store_id", "expect_tree_hash", "args"}
_KEY_MAX_CHARACTERS, _KEYS_MAX = 2048, 64


class TermsCache:
    """`admission.terms`, for the one manifest of its catalog. A denial is never kept."""

    def __init__(self) -> None:
        self._granted: dict[tuple[str, str | None], Terms] = {}

    def terms(self, dispatch: Dispatch, manifest: Manifest, program: str | None, is_session: bool) -> Terms:
        asked = dispatch.model_dump_json(exclude=_OWN)
        if is_session or len(asked) > _KEY_MAX_CHARACTERS:  # a session's terms depend on its args
            return admission.terms(dispatch, manifest, program, is_session)
        if (terms := self._granted.get((asked, program))) is None:
            if len(self._granted) >= _KEYS_MAX:
                self._granted.clear()
            terms = self._granted[asked, program] = admission.terms(dispatch, manifest, program)
        return terms
