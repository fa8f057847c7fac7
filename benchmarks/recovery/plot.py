"""Draws each launcher's progress over time, as an SVG."""

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 340, 56, 190, 34, 44
COLOURS = {"hpcseq": "#0969da", "torchrun": "#cf4d1c", "ft_launcher": "#57823a"}
TICK_S = 20


def draw(outcomes, kills):
    span = max(outcome.curve[-1][0] for outcome in outcomes.values())

    def place(seconds, kept):
        across, up = (WIDTH - LEFT - RIGHT) / span, (HEIGHT - TOP - BOTTOM) / span
        return round(LEFT + seconds * across, 1), round(HEIGHT - BOTTOM - kept * up, 1)

    def line(points, colour, more=""):
        corners = " ".join("{},{}".format(*place(*point)) for point in points)
        return f'<polyline points="{corners}" fill="none" stroke="{colour}" {more}/>'

    def text(x, y, words, anchor="start", colour="#444"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        text(LEFT, 20, "Seconds of training kept; a rank is killed at each dashed line"),
        text(place(span / 2, 0)[0], HEIGHT - 8, "seconds since the first step", "middle"),
    ]
    for tick in range(0, int(span) + 1, TICK_S):
        x, y = place(tick, tick)
        parts.append(line([(0, tick), (span, tick)], "#e6e6e6"))
        parts += [text(x, HEIGHT - BOTTOM + 16, tick, "middle"), text(LEFT - 8, y + 4, tick, "end")]
    parts += [line([(at, 0), (at, span)], "#aaa", 'stroke-dasharray="3 4"') for at in kills]
    label_y = 0
    for name, outcome in sorted(outcomes.items(), key=lambda pair: -pair[1].goodput):
        parts.append(line(_corners(outcome.curve), COLOURS[name], 'stroke-width="2"'))
        label_y = max(label_y + 16, place(*outcome.curve[-1])[1] + 4)
        label = f"{name}: goodput {outcome.goodput:.2f}"
        parts.append(text(WIDTH - RIGHT + 8, label_y, label, colour=COLOURS[name]))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _corners(curve):
    """Return the curve without the points in the middle of an undisturbed stretch."""
    inner = zip(curve, curve[1:], curve[2:], strict=False)
    return [curve[0], *(b for a, b, c in inner if c[0] - a[0] > 0.3), curve[-1]]
