"""Writes the manifests, and the run file inside them, as YAML."""

import re
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `4721e85` and `y` bare. We, or Kubernetes, read those as other types.
        style = "'" if re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(str, _Dumper.represent_text)


def to_yaml(*documents: Any) -> str:
    """Writes values so that every version of YAML reads the same ones back."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)
