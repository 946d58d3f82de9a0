"""YAML text to plain values, with the line of every key.

Scalars stay text and the schema gives them their types, so `1e-3` is a number and `No` is a word.
"""

from typing import Any

import yaml

from kenroute.errors import PolicyError
from kenroute.options import Unquoted

KeyPath = tuple[str | int, ...]
MAX_VALUES = 20_000  # after aliases are expanded
MAX_DEPTH = 32
# libyaml, which PyYAML's wheels carry, also reads an unquoted question mark inside braces.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse_yaml(text: bytes, source: str) -> tuple[Any, dict[KeyPath, int]]:
    lines: dict[KeyPath, int] = {}
    count = 0

    def refuse(node: Any, message: str) -> PolicyError:
        return PolicyError(f"{source}:{node.start_mark.line + 1}: {message}")

    def build(node: yaml.Node, place: KeyPath, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise refuse(node, f"aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels; write it out plainly")
        lines.setdefault(place, node.start_mark.line + 1)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise refuse(node, f"the tag {node.tag[:60]} is not allowed; a policy holds plain values only")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*place, number), depth + 1) for number, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refuse(key, "a key must be a word; put quotes around text that starts with { or [")
            if key.tag.endswith(":merge"):
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise refuse(key, "<< takes a mapping or a list of mappings")
                    merged = build(base, place, depth + 1) | merged
            elif key.value in own:
                raise refuse(key, f"duplicate key '{key.value}' (first on line {lines[*place, key.value]}); keep one")
            else:
                lines[*place, key.value] = key.start_mark.line + 1
                own[key.value] = build(value, (*place, key.value), depth + 1)
        return merged | own

    try:
        depth = 0
        for number, event in enumerate(yaml.parse(text, _LOADER)):  # streams, so any depth is safe here
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or number > MAX_VALUES:
                raise refuse(event, f"nested past {MAX_DEPTH} levels or past {MAX_VALUES:,} values; simplify it")
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PolicyError(
            f"{source}:{line}: not valid YAML: {error.problem}. Indent with spaces, put quotes around text that holds "
            "{, ? or :, and write bounds as {at_least: 0.5}"
        ) from None
    except yaml.YAMLError as error:
        raise PolicyError(f"{source}: not YAML text: {str(error).splitlines()[0]}. Save it as UTF-8") from None
    return (None if root is None else build(root, (), 0)), lines
