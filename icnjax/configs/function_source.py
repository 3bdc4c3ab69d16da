"""A digest of a function's code that ignores its location, comments and formatting."""

import ast
import dis
import functools
import hashlib
import linecache
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

type _FunctionNode = ast.FunctionDef | ast.Lambda

BYTECODE_PREFIX = "bytecode "
"""Starts the digest of a function without source. Only one Python version can compare it."""

# Syntax that changes no result. Annotations are also evaluated differently by each Python version.
_IGNORED_AST_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_MUTATING_METHODS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear")


class FunctionSource(NamedTuple):
    """What the code of a function does, and which outer variables it uses.

    Attributes:
        digest: A digest of the parameter names and the body.
        references: Each access to a global or a closure variable, as the variable's name followed
            by attribute names and string subscripts: `("config", "icn", "alpha")`.
        rebound_names: The outer variables that the function assigns.
        mutated_names: The variables on which it calls methods such as `append`, or sets an item.
    """

    digest: str
    references: list[tuple[str, ...]]
    rebound_names: set[str]
    mutated_names: set[str]


def compute_digest(text: str) -> str:
    """Hash a text.

    Args:
        text: Any string.

    Returns:
        The first 16 hexadecimal digits of its SHA-256 digest.
    """
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


@functools.cache  # the file may be edited while the process still runs the code that it loaded
def analyze_code(code: CodeType) -> FunctionSource:
    """Analyze a function from its syntax tree or, if it has no source, from its bytecode.

    Args:
        code: The code object of the function.

    Returns:
        The digest and the outer variables of the function, including its nested functions.
    """
    instructions = [
        instruction for nested in _iterate_code(code) for instruction in dis.Bytecode(nested)
    ]
    outer_names = set(code.co_freevars)
    rebound_names = set()
    for instruction in instructions:
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            outer_names.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            rebound_names.add(instruction.argval)

    node = _find_function_node(code)
    if node is None:
        references: list[tuple[str, ...]] = [(name,) for name in sorted(outer_names)]
        return FunctionSource(_hash_bytecode(code), references, rebound_names, set())

    parameter_names = [child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)]
    body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
    accesses = {access for statement in body for access in _iterate_accesses(statement)}
    return FunctionSource(
        digest=compute_digest(f"{parameter_names}{_format_syntax(body)}"),
        references=sorted(access for access in accesses if access[0] in outer_names),
        rebound_names=rebound_names,
        mutated_names=set(_iterate_mutated_names(node)),
    )


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _hash_bytecode(code: CodeType) -> str:
    parts = []
    for nested in _iterate_code(code):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in nested.co_consts
            if not isinstance(constant, CodeType)
        ]
        parts.append((nested.co_code, nested.co_names, constants))
    return f"{BYTECODE_PREFIX}{sys.implementation.cache_tag} {compute_digest(repr(parts))}"


@functools.lru_cache(maxsize=16)
def _list_function_nodes(source: str) -> list[_FunctionNode]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _find_function_node(code: CodeType) -> _FunctionNode | None:
    """Return the definition of `code` in its source file, or None if that is not available."""
    linecache.checkcache(code.co_filename)
    nodes = _list_function_nodes("".join(linecache.getlines(code.co_filename)))
    # Breadth-first order is reversed, so that the innermost of nested lambdas is found first.
    for node in reversed(nodes):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
            continue
        is_lambda_on_line = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
        if is_lambda_on_line and _contains_instructions(node.body, code):
            return node
    return None


def _contains_instructions(node: ast.expr, code: CodeType) -> bool:
    """Check whether `node` spans the instructions of `code`, to distinguish lambdas on one line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    for instruction in dis.Bytecode(code):
        positions = instruction.positions
        if (
            positions is None
            or not positions.end_col_offset
            or instruction.opname == "RETURN_VALUE"
        ):
            continue
        if not start <= (positions.lineno or 0, positions.col_offset or 0) <= end:
            return False
    return True


def _format_syntax(value: object) -> str:
    """Format a syntax tree. Empty fields are omitted, because Python versions add such fields."""
    if isinstance(value, list):
        return f"[{','.join(_format_syntax(item) for item in value if not _is_docstring(item))}]"
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if not isinstance(value, ast.AST):
        return ascii(value)
    fields = [
        f"{name}={_format_syntax(field)}"
        for name, field in sorted(ast.iter_fields(value))
        if name not in _IGNORED_AST_FIELDS and field is not None and field != []
    ]
    return f"{type(value).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parse_access(node: ast.AST) -> tuple[str, ...] | None:
    """Convert an expression such as `a.b["c"]` to `("a", "b", "c")`, and any other to None."""
    match node:
        case ast.Name(id=name):
            return (name,)
        case (
            ast.Attribute(value=parent, attr=name)
            | ast.Subscript(value=parent, slice=ast.Constant(value=str(name)))
        ):
            parent_access = _parse_access(parent)
            return None if parent_access is None else (*parent_access, name)
    return None


def _iterate_accesses(node: ast.AST) -> Iterator[tuple[str, ...]]:
    access = _parse_access(node)
    if access is not None:
        yield access
        return
    for child in ast.iter_child_nodes(node):
        yield from _iterate_accesses(child)


def _iterate_mutated_names(function: _FunctionNode) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=method) if method in _MUTATING_METHODS:
                yield name
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                yield name
