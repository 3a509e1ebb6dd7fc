"""Parsing YAML in bounded time and memory, with scalars left as strings.

YAML 1.1 infers a type from the spelling: 0100 is 64, 1:30 is 90, no is false and 2024-01-01 is a date.
Here the setting's declared type decides instead: see `parse_scalar`.
"""

from collections import Counter
from typing import Any, ClassVar

import yaml

from minigpt.config.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES
from minigpt.errors import UserError

_TAG = "tag:yaml.org,2002:"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is optional in PyYAML


class _Loader(_SafeLoader):
    yaml_constructors: ClassVar[dict[str | None, Any]] = {
        **{
            tag: _SafeLoader.yaml_constructors[tag]
            for tag in (None, f"{_TAG}null", f"{_TAG}seq", f"{_TAG}map")
        },
        **dict.fromkeys(
            (_TAG + name for name in ("str", "bool", "int", "float", "timestamp", "value")),
            _SafeLoader.construct_yaml_str,
        ),
    }

    def construct_mapping(self, node: yaml.Node, deep: bool = False) -> Any:
        """Reject duplicate keys: PyYAML lets a second `train:` replace the first."""
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        names = Counter(key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode))
        for name, count in names.items():
            if count > 1:
                raise yaml.YAMLError(f"'{name}' is a duplicate key; keep one")
        return super().construct_mapping(node, deep)


def load_yaml(document: str | bytes, source: str) -> Any:
    """Raises `yaml.YAMLError` for invalid syntax, and a `UserError` that names `source` past a limit."""
    _check_limits(document, source)
    return yaml.load(document, _Loader)


def _check_limits(document: str | bytes, source: str) -> None:
    """Measure the expanded document from parser events, which need no recursion and expand nothing."""
    size_error = UserError(
        f"{source} is too large: with its YAML aliases expanded, a config can have {MAX_CONFIG_BYTES:,} "
        f"bytes and {MAX_CONFIG_VALUES:,} values. Remove aliases, or replace long lists with a glob."
    )
    if len(document) > MAX_CONFIG_BYTES:
        raise size_error
    value_count = byte_count = 0
    open_collections: list[tuple[str | None, int, int]] = []  # the anchor, and both counts at its start
    anchors: dict[str | None, tuple[int, int, int]] = {}  # values, bytes and depth that an alias adds
    max_depths = [0]  # the deepest level reached, in the document and in each open collection
    for event in yaml.parse(document, _Loader):
        depth = len(open_collections)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count, byte_count))
            anchors[event.anchor] = (MAX_CONFIG_VALUES, 0, 0)  # an alias to an open collection is infinite
            max_depths.append(depth + 1)
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first_value, first_byte = open_collections.pop()
            max_depth = max_depths.pop()
            anchors[anchor] = (value_count - first_value, byte_count - first_byte, max_depth - depth + 1)
            max_depths[-1] = max(max_depths[-1], max_depth)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, len(event.value), 0)
            values, size, height = anchors.get(event.anchor, (0, 0, 0))
            value_count, byte_count = value_count + values, byte_count + size
            max_depths[-1] = max(max_depths[-1], depth + height)
        if max_depths[-1] > MAX_CONFIG_DEPTH:
            raise UserError(f"{source} is nested over {MAX_CONFIG_DEPTH} levels deep. A config needs three.")
        if value_count > MAX_CONFIG_VALUES or byte_count > MAX_CONFIG_BYTES:
            raise size_error
