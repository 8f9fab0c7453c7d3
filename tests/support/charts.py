"""What a chart draws."""


def drawn(chart, field):
    """The values of a field, in all of the chart's layers and panels that put it on a channel of position or colour."""
    whole, found = chart.to_dict(), []

    def walk(part, rows):
        data = part.get("data", {})
        rows = data.get("values") or whole.get("datasets", {}).get(data.get("name")) or rows
        channels = (part.get("encoding", {}).get(name, {}) for name in ("x", "x2", "y", "y2", "color"))
        if any(channel.get("field") == field for channel in channels):
            found.extend(row[field] for row in rows if row.get(field) is not None)
        for inner in (
            each for name in ("layer", "concat", "hconcat", "vconcat") for each in part.get(name, ())
        ):
            walk(inner, rows)
        if "spec" in part:
            walk(part["spec"], rows)

    walk(whole, [])
    return set(found)
