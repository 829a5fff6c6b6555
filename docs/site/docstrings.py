"""Shows the docstrings' `>>>` examples as code, which Markdown would take for quotations."""

import re

import griffe


class FenceExamples(griffe.Extension):
    """Fences each paragraph that starts with a prompt."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            example = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
            obj.docstring.value = example.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
