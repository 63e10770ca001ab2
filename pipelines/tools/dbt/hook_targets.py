"""The project's own models that its hooks write, such as an audit log. A branch needs its own copies."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from pipelines.tools.dbt.code_hashes import CodeHasher, Props

_VERB = r"\b(?:(?:insert|merge)\s+into|delete\s+from|update|truncate(?:\s+table)?|alter\s+table)\b"
_WRITES = re.compile(_VERB, re.IGNORECASE)
# The first group is set where the table is only read.
_REF = re.compile(
    r"""(?:\bdelete\s+from\s*\{\{-?\s*|\b(from|join|using)\s*\{\{-?\s*)?"""
    r"""\bref\s*\(\s*(?:['"]\w+['"]\s*,\s*)?['"](\w+)['"]""",
    re.IGNORECASE,
)
_IN_A_COMPUTED_SCHEMA = re.compile(rf'{_VERB}\s+"?\{{\{{[^}}]*\}}\}}\w*"?\."?(\w+)', re.IGNORECASE)
_QUOTED = re.compile(r"""['"](\w+)['"]""")


class HookTargets:
    """Reads the text of hooks and of the macros that they call, so it may find a model that is only read."""

    def __init__(self, resources: Mapping[str, Props], keys: Mapping[str, str], hasher: CodeHasher) -> None:
        self._hasher = hasher
        self._keys: dict[str, set[str]] = defaultdict(set)  # by name or alias
        self._installed: set[str] = set()  # the names of packages' models
        for unique_id, key in keys.items():
            if (props := resources[unique_id])["resource_type"] != "source":
                for name in (props["name"], props.get("alias") or props["name"]):
                    self._keys[name].add(key)
                if props["package_name"] != hasher.root_package:
                    self._installed.add(props["name"])
        self._written_by = cache(self._read)
        self._run_hooks = [
            each["raw_code"] for each in resources.values() if each["resource_type"] == "operation"
        ]

    def of(self, node: Props) -> tuple[str, ...]:
        """The keys that running a node may write, by its own hooks or by on-run-start and on-run-end."""
        own = (hook["sql"] for when in ("pre-hook", "post-hook") for hook in node["config"].get(when) or ())
        return tuple(sorted({key for hook in (*own, *self._run_hooks) for key in self._written_by(hook)}))

    def _read(self, hook: str) -> set[str]:
        macros = self._hasher.macros_called_by(hook)
        if not _WRITES.search(text := "\n".join([hook, *macros])):
            return set()
        names = {name for is_read, name in _REF.findall(text) if not is_read}
        names.update(_IN_A_COMPUTED_SCHEMA.findall(text))
        # Packages that log runs, such as Elementary, look their models up by name.
        for macro in set(macros) - self._hasher.root_macros:
            names |= self._installed.intersection(_QUOTED.findall(macro))
        return {key for name in names for key in self._keys.get(name, ())}
