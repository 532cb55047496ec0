"""Spells a syntax tree as Python 3.11 does, so that a digest does not depend on the version of Python."""

import ast
import copy
import sys

_QUOTES = ("'", '"', '"""', "'''")


def unparse(node: ast.AST) -> str:
    if sys.version_info < (3, 12) or not any(isinstance(each, ast.JoinedStr) for each in ast.walk(node)):
        return ast.unparse(node)
    return ast.unparse(_OlderFStrings().visit(copy.deepcopy(node)))


class _OlderFStrings(ast.NodeTransformer):
    """Since 3.12 an f-string may hold its own kind of quote, and `ast.unparse` makes use of that."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        parts, quotes = list(map(self._part, node.values)), list(_QUOTES)
        for part in parts:
            quotes = sorted((each for each in quotes if each not in part), key=lambda each: part.endswith(each[0]))
        return ast.Name(f"f{quotes[0]}{''.join(parts)}{quotes[0]}", ast.Load()) if quotes else node

    def _part(self, part: ast.expr) -> str:
        if not isinstance(part, ast.FormattedValue):
            assert isinstance(part, ast.Constant)
            text = str(part.value).replace("{", "{{").replace("}", "}}")
            return "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)
        value = ast.unparse(self.visit(part.value))
        value = f"({value})" if isinstance(part.value, ast.IfExp | ast.Lambda) else value
        conversion = f"!{chr(part.conversion)}" if part.conversion != -1 else ""
        spec = (
            f":{''.join(map(self._part, part.format_spec.values))}"
            if isinstance(part.format_spec, ast.JoinedStr)
            else ""
        )
        return f"{{{' ' if value.startswith('{') else ''}{value}{conversion}{spec}}}"
