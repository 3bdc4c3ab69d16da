"""Every public function and class documents its parameters, its result and its exceptions."""

import ast
import re
from pathlib import Path

import icnjax

PACKAGE_DIRECTORY = Path(icnjax.__file__).parent
SECTION_PATTERN = re.compile(r"^(\w+):\n((?:(?: +.*)?(?:\n|$))+)", re.M)
ENTRY_PATTERN = re.compile(r"^ {4}\**(\w+):", re.M)


def parse_sections(node):
    return dict(SECTION_PATTERN.findall(ast.get_docstring(node) or ""))


def list_parameter_names(function):
    arguments = function.args
    parameters = [*arguments.posonlyargs, *arguments.args, arguments.vararg]
    parameters += [*arguments.kwonlyargs, arguments.kwarg]
    return {parameter.arg for parameter in parameters if parameter} - {"self", "cls"}


def iterate_body_nodes(node):
    """Yield the nodes that run when `node` is called, which excludes nested functions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from iterate_body_nodes(child)


def is_property(function):
    return any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list)


def find_function_errors(function):
    if not ast.get_docstring(function):
        return ["has no docstring"]
    if is_property(function):
        return []
    sections = parse_sections(function)
    documented = set(ENTRY_PATTERN.findall(sections.get("Args", "")))
    parameters = list_parameter_names(function)
    errors = [f"does not document {name}" for name in sorted(parameters - documented)]
    errors += [f"documents unknown parameter {name}" for name in sorted(documented - parameters)]
    returns_value = ast.unparse(function.returns) not in ("None", "NoReturn")
    is_context_manager = ast.unparse(function.returns) == "Iterator[None]"
    if returns_value and not is_context_manager and not {"Returns", "Yields"} & set(sections):
        errors.append("has no Returns section")
    raised = [node.exc for node in iterate_body_nodes(function) if isinstance(node, ast.Raise)]
    raised_names = {ast.unparse(exception) for exception in raised if exception}
    if raised_names - {"NotImplementedError"} and "Raises" not in sections:
        errors.append("has no Raises section")
    return errors


def find_class_errors(class_node):
    if not ast.get_docstring(class_node):
        return ["has no docstring"]
    sections = parse_sections(class_node)
    documented = set(ENTRY_PATTERN.findall(sections.get("Attributes", "")))
    documented |= set(ENTRY_PATTERN.findall(sections.get("Args", "")))
    names = set()
    for member in class_node.body:
        if isinstance(member, ast.AnnAssign) and "ClassVar" not in ast.unparse(member.annotation):
            names.add(member.target.id)
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            names |= list_parameter_names(member)
            documented |= set(ENTRY_PATTERN.findall(parse_sections(member).get("Args", "")))
    public_names = {name for name in names if not name.startswith("_")}
    return [f"does not document {name}" for name in sorted(public_names - documented)]


def find_errors(parent, prefix):
    errors = []
    for node in parent.body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        name = f"{prefix}{node.name}"
        if isinstance(node, ast.ClassDef):
            errors += [f"{name} {error}" for error in find_class_errors(node)]
            errors += find_errors(node, f"{name}.")
        elif "overload" not in map(ast.unparse, node.decorator_list):
            errors += [f"{name} {error}" for error in find_function_errors(node)]
    return errors


def test_public_docstrings_name_every_parameter():
    errors = []
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        prefix = f"{path.relative_to(PACKAGE_DIRECTORY)}: "
        errors += find_errors(ast.parse(path.read_text()), prefix)
    assert not errors, "\n".join(errors)


def test_find_errors_reports_each_omission():
    source = '''
def scale(images, factor) -> int:
    """Scale images.

    Args:
        images: The images.
        size: No longer a parameter.
    """
    raise ValueError(factor)
'''
    assert find_errors(ast.parse(source), "") == [
        "scale does not document factor",
        "scale documents unknown parameter size",
        "scale has no Returns section",
        "scale has no Raises section",
    ]
