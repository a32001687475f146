"""The rule of `pool-stack`, stated as plainly as possible."""


def plain_pool_stack(rows):
    """The offsets of (size, start, end) rows."""
    offsets, stack = [0] * len(rows), []
    for row in sorted(range(len(rows)), key=lambda row: rows[row][1:]):
        size, start, _ = rows[row]
        while stack and rows[stack[-1]][2] <= start:
            stack.pop()
        for level in reversed(range(len(stack))):
            other = stack[level]
            if rows[other][2] <= start and rows[other][0] == size:
                offsets[row], stack[level] = offsets[other], row
                break
        else:
            offsets[row] = offsets[stack[-1]] + rows[stack[-1]][0] if stack else 0
            stack.append(row)
    return offsets
