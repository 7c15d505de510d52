"""Write options.md and api.md from the code: `python docs/generate.py`."""

import argparse
import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path
from textwrap import dedent, indent
from typing import get_args

import nodeloom as nl
from nodeloom import nn
from nodeloom.cli.parser import METHOD_OPTIONS, make_parser
from nodeloom.config import METHODS, ReadOptions, RunOptions, find_methods_with_option, format_flag
from nodeloom.config.methods import format_option_value
from nodeloom.config.options import get_declared_types

NOTE = "This page is generated from the code by `python docs/generate.py`."
GNNS = ", ".join(name for name, cls in METHODS.items() if issubclass(cls, nl.GNN))
SHARED_OPTIONS = {
    "Input": fields(ReadOptions),
    "Run": fields(RunOptions),
    "Method": [next(iter(find_methods_with_option(name).values())) for name in METHOD_OPTIONS],
}
INTERNAL_MEMBERS = {"from_edge_list", "iter_arc_chunks", "compute_relative_weights", "compute_edge_mask", "attach_log"}
INTERNAL_MEMBERS |= {"known_ids", "list_embedders", "describe", "conform_graph", "predict_selection", "from_model"}
INTERNAL_MEMBERS |= {"select_nodes", "bind_graph", "bind_rows", "predict_table", "find_locality", "get_predicted_type"}
LAYER_MEMBERS = {"forward", "from_graph", "gather", "blocks", "of"}  # the other members in `nn` are internal


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def format_flags(settings):
    return ", ".join(f"`{format_flag(setting.name)}`" for setting in settings)


def format_values(setting):
    choices = [f"`{choice}`" for choice in get_args(get_declared_types(setting)[0]) if isinstance(choice, str)]
    low, high = (f"{setting.metadata[end]:,}".removesuffix(".0") for end in ("low", "high"))
    return ", ".join(choices) if high == "inf" else f"{low} to {high}"


def format_by_method(declared, describe):
    """Each distinct text, after the methods that share it."""
    methods_by_text = {}
    for method, setting in declared.items():
        methods_by_text.setdefault(describe(setting), []).append(method)
    lines = (": ".join(filter(None, [", ".join(methods), text])) for text, methods in methods_by_text.items())
    return "; ".join(lines).replace(GNNS, "GNNs")


def format_default(setting):
    return "" if setting.default is None else f"`{format_option_value(setting.default)}`"


def format_shared_row(setting):
    declared = find_methods_with_option(setting.name) or {"": setting}
    opposite = setting.metadata["opposite"]
    dependencies = {cls.dependencies[setting.name] for cls in METHODS.values() if setting.name in cls.dependencies}
    return [
        format_flags([setting]) + (f", `{format_flag(opposite)}`" if opposite else ""),
        setting.metadata["help"]
        + "".join(f", with `{format_flag(name)} {choice}`" for name, choice in sorted(dependencies)),
        format_by_method(declared, format_values)
        if len(set(map(format_values, declared.values()))) > 1
        else format_values(setting),
        format_by_method(declared, format_default),
    ]


def list_visible_actions(parser):
    actions = [action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help"]
    return sorted(actions, key=lambda action: bool(action.option_strings))


def format_command_section(name, parser, shared_help):
    """Its own options in full, and by name the shared ones whose help is the `usual` one."""
    own = [action for action in list_visible_actions(parser) if (action.dest, action.help) not in shared_help]
    rows = [
        [f"`{' '.join(filter(None, [', '.join(action.option_strings), action.metavar]))}`", action.help]
        for action in own
    ]
    taken = {action.dest for action in list_visible_actions(parser)}
    others = []
    for title, group in SHARED_OPTIONS.items():
        accepted, missing = (
            [setting for setting in group if (setting.name in taken) == side] for side in (True, False)
        )
        if len(accepted) <= max(len(missing), 2):
            which = format_flags(accepted)
        else:
            which = f"all except {format_flags(missing)}" if missing else "all"
        if accepted:
            others.append(f"- [{title} options](#{title.lower()}-options): {which}")
    usage = f"`{parser.usage % vars(parser)}`: {parser.description}."
    return [f"## {name}", usage, format_table(["Option", "Meaning"], rows), "\n".join(others)]


def generate_options_page():
    commands = make_parser()[1]
    yield from ["# Option reference", f"{NOTE} `nodeloom COMMAND --help` prints the same options."]
    yield "Each flag is also a key of a [`--config` file](commands.md#options-in-a-file)."
    yield ", ".join(f"[{name}](#{name})" for name in commands)
    names = {setting.name for group in SHARED_OPTIONS.values() for setting in group}
    shared_help = {
        (action.dest, action.help) for action in list_visible_actions(commands["embed"]) if action.dest in names
    }
    for name, parser in commands.items():
        yield from format_command_section(name, parser, shared_help)
    for title, group in SHARED_OPTIONS.items():
        last_header = "Methods that take it, and their default" if title == "Method" else "Default"
        yield from [
            f"## {title} options",
            format_table(["Option", "Meaning", "Values", last_header], map(format_shared_row, group)),
        ]
    yield f"GNNs are {GNNS}. Where a command's own table lists an option, that meaning and default hold."


def format_signature(function):
    """As the source has it, since the text of an evaluated type depends on library versions."""
    node = ast.parse(dedent(inspect.getsource(function))).body[0]
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    returns = ast.unparse(node.returns).strip("'")
    return f"({ast.unparse(node.args)})" + ("" if returns == "None" else f" -> {returns}")


def format_docstring(value):
    """Turn the indented entries of each Google-style section into a Markdown list."""

    def format_section(match):
        entries = re.split(r"\n(?=\S)", dedent(match[2]).strip())
        items = (re.sub(r"^([\w*, ]+): ", r"`\1`: ", " ".join(entry.split())) for entry in entries)
        if match[1] == "Returns":
            return f"**Returns** {' '.join(match[2].split())}\n"
        return f"**{match[1]}**\n\n" + "".join(f"- {item}\n" for item in items)

    text = inspect.getdoc(value) + "\n"
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises|Shapes):\n((?: +.*\n)+)", format_section, text).strip()


def format_members(cls):
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("nodeloom")]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        is_public = name in LAYER_MEMBERS if cls.__name__ in nn.__all__ else name not in INTERNAL_MEMBERS
        member = getattr(cls, name, None)
        if is_public and name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
            call = format_signature(member) if callable(member) else ""
            if member.__doc__:
                yield f"- `{name}{call}`\n\n{indent(format_docstring(member), '  ')}"


def format_entry(prefix, name, value):
    if value in METHODS.values():
        call = f"(*, {', '.join(f'{setting.name}={setting.default!r}' for setting in fields(value))})"
    elif not inspect.isclass(value):
        call = format_signature(value)
    else:  # a dataclass's own `__init__` has no source
        constructor = vars(value).get("__init__")
        call = format_signature(constructor) if constructor and Path(constructor.__code__.co_filename).is_file() else ""
    yield from [f"### {prefix}.{name}", *([f"`{name}{call}`"] if call else []), format_docstring(value)]
    if inspect.isclass(value) and value not in METHODS.values():
        yield from format_members(value)


def generate_api_page():
    public = {name: getattr(nl, name) for name in nl.__all__}
    functions = [name for name, value in public.items() if not inspect.isclass(value)]
    methods = [name for name, value in public.items() if value in (*METHODS.values(), nl.Attention)]
    classes = [name for name in public if name not in functions + methods]
    yield from ["# API reference", f"{NOTE} It assumes `import nodeloom as nl` and `from nodeloom import nn`."]
    yield "A keyword means what [the flag of the same name](options.md) does: `num_walks=10` is `--num-walks 10`."
    for title, names in ("Functions", functions), ("Classes", classes), ("Methods", methods):
        yield f"## {title}"
        yield from (text for name in names for text in format_entry("nl", name, public[name]))
    yield from ["## PyTorch layers", "[Layers](nn.md) shows how to use these."]
    yield from (text for name in nn.__all__ for text in format_entry("nn", name, getattr(nn, name)))


def pages():
    generators = {"options.md": generate_options_page(), "api.md": generate_api_page()}
    return {Path(__file__).with_name(name): "\n\n".join(paragraphs) + "\n" for name, paragraphs in generators.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
