"""Sets up Altair for a notebook. Altair is slow to import, so it is loaded only on request."""

from typing import Any


def setup_charts() -> None:
    """Gives all of this session's Altair charts railsim's look, and draws them without internet.

    Altair's default renderer fetches its scripts from the web. After this call, JupyterLab draws
    each chart with the scripts that it ships, and any other viewer gets an SVG picture. Call it
    once, at the top of a notebook.

    Example:
        >>> import altair as alt
        >>> rs.setup_charts()
        >>> alt.theme.active, alt.renderers.active
        ('railsim', 'railsim')

        This undoes it.

        >>> _ = alt.theme.enable("default"), alt.renderers.enable("default")
    """
    import altair as alt

    from railsim.charts.theme import CONFIG

    theme: Any = {"config": alt.Config(**CONFIG).to_dict()}
    alt.theme.register("railsim", enable=True)(lambda: theme)
    alt.renderers.register("railsim", _mime_bundle)
    alt.renderers.enable("railsim")


def _mime_bundle(spec: dict[str, Any], **_: object) -> dict[str, Any]:
    from railsim.charts.converter import NoAddressSpaceError, call_vl_convert

    try:
        picture = {"image/svg+xml": call_vl_convert("vegalite_to_svg", vl_spec=spec)}
    except NoAddressSpaceError as error:
        picture = {"text/plain": f"Only JupyterLab can show this chart. {error}"}
    # Version 5 is the newest that every JupyterLab 4 knows by name.
    return {"application/vnd.vegalite.v5+json": spec} | picture
