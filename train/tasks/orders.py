"""The config's `order`, which is written as the call that makes it: "blocks", or "repeated(3)"."""

import ast

import input_pipeline as ip
from input_pipeline.support import unknown_name

_NAMES = sorted(set(ip.orders.__all__) - {"Order"})  # type: ignore[attr-defined]


def order_of(written: str | None) -> ip.orders.Order | None:
    if not (text := (written or "").strip()):
        return None
    if (name := text.partition("(")[0].strip()) not in _NAMES:
        raise unknown_name("order", name, _NAMES)
    try:
        call = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise SyntaxError("it is more than one call")
        keywords = {str(each.arg): _value(each.value) for each in call.keywords}
        return getattr(ip.orders, name)(*map(_value, call.args), **keywords)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot use config.order={text!r}: {str(error).rstrip('.')}. Write it like balanced, "
            "balanced(site), weighted(weight), repeated(3) or mixture([0.7, 0.3])."
        ) from None


def _value(node: ast.expr) -> object:
    """A field's name needs no quotes, which a shell would take away."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)
