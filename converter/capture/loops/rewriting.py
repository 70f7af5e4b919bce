"""Gives a function new code, in which the bodies of some loops are functions of their variables.

    for t in range(n):              items = tools.items(tools.call(range, n))
        y = f(y, t)                 if tools.rolls(site, items):
        if done(y):                     def body(item, y, ...):
            break                           t = item
                                            y = f(y, t)
                                            if done(y):
                                                return 1, locals()
                                            return 0, locals()
                                        code, changed = tools.roll(site, items, body, locals(), ...)
                                        y = changed["y"]
                                    else:
                                        (the loop as it was)

The code is 0 to go on, 1 for `break`, and from 2 up for each `return`, whose value is computed after the
loop. The source is used only if it compiles to the very code that is running, so it cannot change what a
model means.
"""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import types
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from ...core.aliases import Raw

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
#: A constant of the new code, which is then replaced by the object that has `call`, `items`, `rolls` and
#: `roll`.
_TOOLS = "\0tools"


class Site(NamedTuple):
    """Where a loop or a list comprehension begins."""

    file: str
    line: int
    column: int


class Variables(NamedTuple):
    """Those that a loop's body names."""

    named: tuple[str, ...]
    #: Each trip sets these before it reads them, and nothing else reads them.
    scratch: tuple[str, ...]
    #: The body sets these, and the code around it reads them.
    lasting: tuple[str, ...]
    #: The function's own. The others belong to a function around it.
    own: tuple[str, ...]
    #: Whether the body can end the loop.
    exits: bool
    #: Whether it is a `while` with a test. Its last trip then makes only that.
    tested: bool = False


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def syntax_tree(file: str) -> ast.Module:
    return _parsed("".join(linecache.getlines(file)))


def _covers(node: Raw, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def _within(nodes: Iterable[ast.AST], stop: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """These nodes and all in them. Of a node that is a `stop`, only the `else` of a loop is entered."""
    for node in nodes:
        yield node
        yield from _within(
            getattr(node, "orelse", ()) if isinstance(node, stop) else ast.iter_child_nodes(node), stop
        )


def _exits(body: Iterable[ast.AST]) -> bool:
    body = list(body)
    breaks = any(isinstance(node, ast.Break) for node in _within(body, (*_SCOPES, *_LOOPS)))
    return breaks or any(isinstance(node, ast.Return) for node in _within(body))


def sites_counted_at(file: str, line: int, later: bool) -> set[Site]:
    """The loops that have this line in their header. With `later`, also those further on in its function."""
    functions = [
        n
        for n in ast.walk(syntax_tree(file))
        if isinstance(n, (ast.FunctionDef, ast.Lambda)) and _covers(n, line)
    ]
    found = set()
    for node in ast.walk(functions[-1]) if functions else ():
        header = node.generators[0] if isinstance(node, ast.ListComp) else node
        if isinstance(node, (ast.For, ast.ListComp)) and isinstance(header, (ast.For, ast.comprehension)):
            begins = _covers(header.iter, line) or node.lineno == line
            found |= (
                {Site(file, node.lineno, node.col_offset)}
                if begins or (later and node.lineno > line)
                else set()
            )
    return found


def sites_ended_at(file: str, line: int) -> set[Site]:
    """The innermost loop that a test on this line can end."""
    loops = [node for node in ast.walk(syntax_tree(file)) if isinstance(node, _LOOPS) and _covers(node, line)]
    for loop in loops[-1:]:
        tests = [node.test for node in _within(loop.body) if isinstance(node, ast.If) and _exits([node])]
        if any(
            _covers(test, line) for test in (*tests, *([loop.test] if isinstance(loop, ast.While) else []))
        ):
            return {Site(file, loop.lineno, loop.col_offset)}
    return set()


def rewritten(function: types.FunctionType, sites: Collection[Site], tools: object) -> types.CodeType | None:
    """New code for a function, or None if it has none of these loops or its source is not to be had."""
    code = function.__code__
    lines = {line for each in _codes(code) for _, _, line in each.co_lines()}
    if not (own := frozenset(site for site in sites if site.file == code.co_filename and site.line in lines)):
        return None
    source = "".join(linecache.getlines(code.co_filename))
    plain, new = (_compiled(source, code.co_filename, each) for each in (frozenset(), own))
    key = _key(code)
    if plain.get(key) != code or new[key].co_freevars != code.co_freevars:
        return None
    return _with_tools(new[key], tools)


def _key(code: types.CodeType) -> Hashable:
    """The same for a function before and after it is rewritten."""
    return code.co_name, code.co_firstlineno, code.co_varnames[: code.co_argcount]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


@functools.lru_cache(maxsize=32)
def _compiled(source: str, file: str, sites: frozenset[Site]) -> dict[Hashable, types.CodeType]:
    tree = _Rewriter(file, sites).visit(copy.deepcopy(_parsed(source))) if sites else _parsed(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    return {_key(code): code for code in _codes(module)}


def _with_tools(code: types.CodeType, tools: object) -> types.CodeType:
    def replaced(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return _with_tools(constant, tools)
        return tools if isinstance(constant, str) and constant == _TOOLS else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _filled(template: str, like: Raw, **parts: Raw) -> list[Raw]:
    """The statements of `template` at the line of `like`, with each of these names replaced by its nodes."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Raw:
            return ast.Constant(_TOOLS) if node.id == "TOOLS" else parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Raw:
            is_part = isinstance(node.value, ast.Name) and node.value.id in parts
            return parts[getattr(node.value, "id")] or ast.Pass() if is_part else self.generic_visit(node)  # noqa: B009

    tree = ast.parse(template)
    for node in ast.walk(tree):
        vars(node).update(lineno=like.lineno, end_lineno=like.lineno, col_offset=0, end_col_offset=0)
    return Filling().visit(tree).body


def _names(
    nodes: Iterable[ast.AST], context: type | tuple[type, ...] = (ast.Load, ast.Store, ast.Del)
) -> set[str]:
    return {
        n.id
        for node in nodes
        for n in ast.walk(node)
        if isinstance(n, ast.Name) and isinstance(n.ctx, context)
    }


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that these statements bind, in their own scope."""
    found = list(_within(nodes, (*_SCOPES, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)))
    names = {node.id for node in found if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return names | {node.name for node in found if isinstance(node, ast.FunctionDef)}


def _declared(function: ast.FunctionDef) -> set[str]:
    """The names in its `global` and `nonlocal` statements."""
    statements = (node for node in ast.walk(function) if isinstance(node, (ast.Global, ast.Nonlocal)))
    return {name for node in statements for name in node.names}


def _set_before_read(body: list[ast.stmt]) -> set[str]:
    found, read = set[str](), set[str]()
    for statement in body:
        read |= _names([statement], ast.Load) - found
        if isinstance(statement, (ast.Assign, ast.FunctionDef)):
            found |= _stored([statement]) - read
        read |= {
            n.target.id
            for n in ast.walk(statement)
            if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
        } - found
    return found


class _Exits(ast.NodeTransformer):
    """Turns what leaves a loop's body into a return from its function."""

    def __init__(self) -> None:
        self.returns: list[ast.Return] = []
        self._depth = 0

    def visit(self, node: Raw) -> Raw:
        if isinstance(node, ast.Return):
            self.returns.append(node)
            return _filled(f"return {len(self.returns) + 1}, locals()", node)
        if isinstance(node, (ast.Break, ast.Continue)) and not self._depth:
            return _filled(f"return {int(isinstance(node, ast.Break))}, locals()", node)
        if isinstance(node, _LOOPS):
            self._depth += 1
            node.body = self.all(node.body)
            self._depth -= 1
            node.orelse = self.all(node.orelse)
            return node
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)

    def all(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return getattr(self.generic_visit(ast.Module(body, [])), "body")  # noqa: B009


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, sites: Collection[Site]) -> None:
        self._file, self._sites = file, sites
        #: Each function that is being visited, as it was written.
        self._functions: list[ast.FunctionDef] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Raw:
        if not any(_covers(node, site.line) for site in self._sites):
            return node
        self._functions.append(copy.deepcopy(node))
        self.generic_visit(node)
        self._functions.pop()
        return node

    def visit_ListComp(self, node: ast.ListComp) -> Raw:
        site, (first, *others) = Site(self._file, node.lineno, node.col_offset), node.generators
        self.generic_visit(node)
        if site not in self._sites or others or first.ifs:
            return node
        parts = {"ITEMS": self._sequence(first.iter), "ELEMENT": node.elt, "TARGET": first.target}
        element = "lambda _item: [ELEMENT for TARGET in [_item]][0]"
        template = f"TOOLS.comprehension({tuple(site)}, TOOLS.items(ITEMS), {element})"
        return _filled(template, node, **parts)[0].value

    def _sequence(self, node: Raw) -> Raw:
        """With each call going through `tools.call`, which knows `range`, `zip` and the like."""
        if not isinstance(node, ast.Call) or _names([node.func]) & {"super", "locals", "vars"}:
            return node
        made = _filled("TOOLS.call()", node)[0].value
        made.args, made.keywords = [node.func, *map(self._sequence, node.args)], node.keywords
        return made

    def visit_For(self, node: ast.For | ast.While) -> Raw:
        site = Site(self._file, node.lineno, node.col_offset)
        self.generic_visit(node)
        if site not in self._sites or not self._functions or not self._can_move(node):
            return node
        items, body, code, changed = (f"_{role}_{site.line}" for role in ("items", "body", "code", "changed"))
        plain = copy.deepcopy(node)
        if isinstance(node, ast.For) and isinstance(plain, ast.For):
            start = _filled(f"{items} = TOOLS.items(ITEMS)", node, ITEMS=self._sequence(node.iter))
            first, plain.iter = (
                _filled("TARGET = _item", node, TARGET=node.target),
                ast.Name(items, ast.Load()),
            )
        else:
            assert isinstance(plain, ast.While)
            start = _filled(f"{items} = None", node)
            first = _filled("if not TEST: break", node, TEST=plain.test)
        statements, exits = [*copy.deepcopy(first), *node.body], _Exits()
        variables = self._variables(node, statements)
        inner = exits.all(statements)
        after = [f"    if {name!r} in {changed}: {name} = {changed}[{name!r}]" for name in variables.own]
        after += [f"    if {code} == {index + 2}: RETURN_{index}" for index in range(len(exits.returns))]
        after += [f"    if {code} == 0: OTHERWISE"] * bool(node.orelse)
        lines = [
            f"if TOOLS.rolls({tuple(site)}, {items}):",
            f"    def {body}(_item, {', '.join(variables.own)}):",
            *(f"        if TOOLS.is_unbound({name}): del {name}" for name in variables.own),
            "        BODY",
            "        return 0, locals()",
            f"    {code}, {changed} = TOOLS.roll({tuple(site)}, {items}, {body}, locals(), "
            f"{tuple(variables)})",
            *after,
            "else: PLAIN",
        ]
        returns = {f"RETURN_{index}": each for index, each in enumerate(exits.returns)}
        return [
            *start,
            *_filled("\n".join(lines), node, BODY=inner, PLAIN=plain, OTHERWISE=node.orelse, **returns),
        ]

    visit_While = visit_For

    def _outside(self, loop: Raw, kinds: type | tuple[type, ...]) -> list[Raw]:
        """The nodes of its function that are not in the loop's body. What the loop returns counts too."""
        start, end = (
            loop.body[0].lineno,
            max(getattr(n, "end_lineno", None) or 0 for s in loop.body for n in ast.walk(s)),
        )
        found = [node for node in ast.walk(self._functions[-1]) if isinstance(node, kinds)]
        return [node for node in found if not min(start, loop.lineno) <= getattr(node, "lineno", 0) <= end]

    def _can_move(self, loop: ast.For | ast.While) -> bool:
        """Not if the body yields, returns from a `with` or a `try`, or sets another function's variable."""
        inside, function = list(_within(loop.body)), self._functions[-1]
        declared = _declared(function)
        closures = [
            node
            for node in self._outside(loop, _SCOPES)
            if node is not function and node.lineno < loop.lineno
        ]
        guarded = _within(node for node in inside if isinstance(node, (ast.With, ast.Try)))
        return not (
            any(isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await)) for node in inside)
            or any(isinstance(node, ast.Return) for node in guarded)
            or _stored(loop.body) & (declared | set().union(*map(_free, closures)))
        )

    def _variables(self, loop: ast.For | ast.While, body: list[ast.stmt]) -> Variables:
        function, named, stored = self._functions[-1], _names(body), _stored(body)
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        declared = _declared(function)
        own = stored | (named & (parameters | _stored(function.body)) - declared)
        returned = _names(node for node in _within(body) if isinstance(node, ast.Return))
        lasting = stored & (_names(self._outside(loop, ast.Name), ast.Load) | returned)
        tested = isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant)
        groups = (
            tuple(sorted(group)) for group in (named | stored, _set_before_read(body) - lasting, lasting, own)
        )
        return Variables._make((*groups, _exits(body), tested))


def _free(function: Raw) -> set[str]:
    """The variables that a nested function reads from around it."""
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    return _names([function], ast.Load) - parameters - _names([function], ast.Store)
