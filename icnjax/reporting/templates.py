"""Rendering of the Jinja templates in this package."""

import base64

import jinja2


def make_data_uri(content: bytes, media_subtype: str = "png") -> str:
    """Embed an image file in a `data:` URI.

    Args:
        content: The encoded image.
        media_subtype: The subtype of its `image/...` media type, such as "png" or "jpeg".

    Returns:
        A Base64 URI for the `src` attribute of an `img` element.
    """
    return f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"


def render_template(template_name: str, **variables: object) -> bytes:
    """Render a template with HTML escaping, so that user-supplied text cannot become markup.

    Args:
        template_name: The name of a template file in `icnjax.reporting`.
        **variables: The template variables.

    Returns:
        The page, encoded as UTF-8. Surrogates from undecodable file names become "?".
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("icnjax.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template_name).render(**variables).encode(errors="replace")
