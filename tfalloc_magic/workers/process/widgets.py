"""Shows the user which of a worker's widgets stop working when it ends."""

import sys

from tfalloc_magic.notices import say
from tfalloc_magic.private_names import optional

_TOOLTIP = "The worker that answered this control has ended. Run its cell again."


def disable_dependent() -> None:
    """Disables each control that needs this process. The kernel follows the others' values."""
    if "ipywidgets" not in sys.modules:
        return
    from tfalloc_magic.ipython_compat import widgets

    with optional("widgets whose callbacks have ended are not disabled"):
        controls = [widget for widget in widgets.instances() if widget.has_trait("disabled")]
        # Only the widget's own class can decode a date or an upload.
        dependent = [
            control
            for control in controls
            if widgets.has_callbacks(control)
            or (control.has_trait("value") and control.trait_metadata("value", "from_json"))
        ]
        for control in dependent:
            control.unobserve_all()
            control.disabled, control.tooltip = True, _TOOLTIP
        if dependent:
            say(
                "Widgets that need this worker have been disabled, as it has ended. Run their cell "
                "again. They last under `keep` with a long `idle`, or under `suspend`."
            )
