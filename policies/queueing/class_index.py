"""Compiled index of the pending equivalence classes. It finds the first class that may start in logarithmic time.

Each class is a row of one table. The rows of one queue and static key form a treap in queue order, and each row stores
the minimum of every attribute over its subtree. A failed placement is stored once, as a rule, and not on each class
that it also excludes. A search skips every subtree whose minimums a rule excludes.

All values are floats, so that a call passes few arrays. Row 0 is the empty tree.
"""

from policies.placement.kernels import Floats, Ints, compile_helper, compile_inline_kernel
from policies.queueing.order import NORMAL, URGENCY_COUNT

# Class statuses. BLOCKED: does not fit now. RESERVATION_TRIED: blocked, and already considered for a reservation.
# INFEASIBLE: would not fit even if running jobs ended. SKIPPED: ignored until the next pass.
READY, BLOCKED, RESERVATION_TRIED, INFEASIBLE, SKIPPED = range(5)

# Attributes of a class. A negated attribute gives the subtree's maximum. VERSION orders the writes of rows and rules.
CPU, MEMORY, GPU, REPLICAS, RUNTIME, CONSTRAINTS, ADMISSION, STATUS, QUOTA = range(9)
NEGATED_VERSION, NEGATED_CONSTRAINTS, NEGATED_ADMISSION, NEGATED_QUOTA = range(QUOTA + 3, QUOTA + 7)
ATTRIBUTE_COUNT = NEGATED_QUOTA + 3
# Columns of the class table. OWN and SUBTREE are the offsets of the row's attributes and of its subtree's minimums.
LEFT, RIGHT, PARENT, TREE, QUEUE, LEVEL, PRIORITY, KEY, ARRIVAL, OWN = range(10)
SUBTREE = OWN + ATTRIBUTE_COUNT
COLUMN_COUNT = SUBTREE + ATTRIBUTE_COUNT
# Rows of the tree table, which has a column per tree. FIRST is the leftmost row.
ROOT, FIRST, MIN_STATUS, STATIC_KEY, TREE_QUEUE, TREE_FIELD_COUNT = range(6)
# Columns of the static key table: the largest free CPU, MEMORY and GPU on its nodes, then when they were measured and
# when a node last gained capacity.
MEASURED_VERSION, FREED_VERSION, STATIC_COLUMN_COUNT = range(GPU + 1, GPU + 4)
# A rule gives its STATUS to the earlier rows with its constraints whose attributes up to RUNTIME are at least its own.
# A rule's ADMISSION is ANY_ADMISSION, or must be equal. Older rules are overwritten, which only costs another try.
RULE_VERSION, RULE_COLUMN_COUNT = STATUS + 1, STATUS + 2
MAX_RULES = 8  # for each constraints index
ANY_ADMISSION = -1


@compile_inline_kernel
def is_ahead(table: Floats, row: int, other_row: int, shares: Floats, paths: Ints, uses_fair_share: bool) -> bool:
    difference = table[other_row, LEVEL] - table[row, LEVEL]
    if difference == 0 and table[row, LEVEL] % URGENCY_COUNT == NORMAL:
        queue, other_queue = int(table[row, QUEUE]), int(table[other_row, QUEUE])
        for depth in range(paths.shape[1] if uses_fair_share and other_queue != queue else 0):
            if paths[queue, depth] != paths[other_queue, depth]:  # shares are comparable only between siblings
                difference = shares[paths[other_queue, depth]] - shares[paths[queue, depth]]
                break
    return bool(difference > 0 if difference else _is_ahead_in_queue(table, row, other_row))


@compile_helper
def _is_ahead_in_queue(table: Floats, row: int, other_row: int) -> bool:
    difference = table[other_row, LEVEL] - table[row, LEVEL]
    if difference == 0 and table[row, LEVEL] % URGENCY_COUNT == NORMAL:
        difference = table[row, PRIORITY] - table[other_row, PRIORITY]
    if difference == 0 and table[row, KEY] != table[other_row, KEY]:
        difference = table[other_row, KEY] - table[row, KEY]
    return bool((difference or table[other_row, ARRIVAL] - table[row, ARRIVAL]) > 0)


@compile_helper
def _get_heap_priority(table: Floats, row: int) -> int:
    """Return a deterministic hash of the arrival number of `row`, which balances the treap."""
    value = int(table[row, ARRIVAL]) % 2**31 * 1_597_334_677 % 2**32
    return (value ^ value >> 15) * 1_103_515_245 % 2**32


@compile_helper
def _update_minimums(table: Floats, row: int) -> None:
    left, right = int(table[row, LEFT]), int(table[row, RIGHT])
    for column in range(SUBTREE, table.shape[1]):
        table[row, column] = min(table[row, column - ATTRIBUTE_COUNT], table[left, column], table[right, column])


@compile_helper
def _update_ancestors(table: Floats, trees: Ints, tree: int, row: int) -> None:
    """Recompute the minimums from `row` to the root, and the summary of `tree`."""
    while row:
        _update_minimums(table, row)
        row = int(table[row, PARENT])
    row = trees[ROOT, tree]
    trees[MIN_STATUS, tree] = int(min(table[row, SUBTREE + STATUS], SKIPPED))
    while table[row, LEFT]:
        row = int(table[row, LEFT])
    trees[FIRST, tree] = row


@compile_helper
def _replace_subtree(table: Floats, trees: Ints, row: int, replacement: int) -> None:
    parent = int(table[row, PARENT])
    if parent:
        table[parent, LEFT if table[parent, LEFT] == row else RIGHT] = replacement
    else:
        trees[ROOT, int(table[row, TREE])] = replacement
    if replacement:
        table[replacement, PARENT] = parent


@compile_helper
def _rotate_up(table: Floats, trees: Ints, row: int) -> None:
    parent = int(table[row, PARENT])
    side, other_side = (LEFT, RIGHT) if table[parent, LEFT] == row else (RIGHT, LEFT)
    _replace_subtree(table, trees, parent, row)
    child = int(table[row, other_side])
    table[parent, side], table[row, other_side], table[parent, PARENT] = child, parent, row
    if child:
        table[child, PARENT] = parent
    _update_minimums(table, parent)


@compile_inline_kernel
def insert_row(table: Floats, trees: Ints, row: int) -> None:
    """Link `row` into its tree. The caller has written its columns from TREE to NEGATED_VERSION."""
    table[row, OWN + NEGATED_CONSTRAINTS] = -table[row, OWN + CONSTRAINTS]
    table[row, OWN + NEGATED_ADMISSION] = -table[row, OWN + ADMISSION]
    for resource in range(3):
        table[row, OWN + NEGATED_QUOTA + resource] = -table[row, OWN + QUOTA + resource]
    tree = int(table[row, TREE])
    parent, child, side = 0, trees[ROOT, tree], LEFT
    while child:
        parent, side = child, LEFT if _is_ahead_in_queue(table, row, child) else RIGHT
        child = int(table[parent, side])
    table[row, LEFT], table[row, RIGHT], table[row, PARENT] = 0, 0, parent
    if parent:
        table[parent, side] = row
    else:
        trees[ROOT, tree] = row
    while table[row, PARENT] and _get_heap_priority(table, row) > _get_heap_priority(table, int(table[row, PARENT])):
        _rotate_up(table, trees, row)
    _update_ancestors(table, trees, tree, row)


@compile_inline_kernel
def remove_row(table: Floats, trees: Ints, row: int) -> None:
    while table[row, LEFT] and table[row, RIGHT]:
        left, right = int(table[row, LEFT]), int(table[row, RIGHT])
        _rotate_up(table, trees, left if _get_heap_priority(table, left) > _get_heap_priority(table, right) else right)
    _replace_subtree(table, trees, row, int(table[row, LEFT] + table[row, RIGHT]))
    _update_ancestors(table, trees, int(table[row, TREE]), int(table[row, PARENT]))


@compile_inline_kernel
def set_status(table: Floats, trees: Ints, row: int, status: int) -> None:
    table[row, OWN + STATUS] = status
    _update_ancestors(table, trees, int(table[row, TREE]), row)


@compile_inline_kernel
def get_status(
    table: Floats, trees: Ints, static_keys: Floats, rules: Floats, expired_versions: Floats, row: int, offset: int
) -> int:
    """Return the status of `row` if `offset` is OWN, or a lower bound for its subtree if it is SUBTREE.

    A rule is ignored unless it is newer than `expired_versions[status]`.
    """
    status, version = int(table[row, offset + STATUS]), -table[row, offset + NEGATED_VERSION]
    static_key = trees[STATIC_KEY, int(table[row, TREE])]
    freed_version = static_keys[static_key, FREED_VERSION]
    if static_keys[static_key, MEASURED_VERSION] > max(version, freed_version):
        for resource in range(GPU + 1):
            if table[row, offset + resource] > static_keys[static_key, resource]:
                status = max(status, BLOCKED)
    constraints, is_tried = int(table[row, offset + CONSTRAINTS]), False
    for rule in range(rules.shape[1] if constraints == -table[row, offset + NEGATED_CONSTRAINTS] else 0):
        if rules[constraints, rule, RULE_VERSION] < version:
            break  # the newest rule is first
        rule_status, admission = int(rules[constraints, rule, STATUS]), rules[constraints, rule, ADMISSION]
        expired_version = max(expired_versions[rule_status], 0.0 if rule_status == SKIPPED else freed_version)
        is_match = rules[constraints, rule, RULE_VERSION] > expired_version and (
            admission == ANY_ADMISSION
            or admission == table[row, offset + ADMISSION] == -table[row, offset + NEGATED_ADMISSION]
        )
        for attribute in range(RUNTIME + 1):
            is_match &= table[row, offset + attribute] >= rules[constraints, rule, attribute]
        if is_match and rule_status == RESERVATION_TRIED:
            is_tried = True
        elif is_match:
            status = max(status, rule_status)
    return RESERVATION_TRIED if is_tried and status == BLOCKED else status


@compile_helper
def _is_over_limit(table: Floats, row: int, column: int, sign: int, paths: Ints, remaining_quota: Floats) -> bool:
    """Return whether `sign` times the charge at `column` of `row` exceeds a queue limit.

    A guarantee overrides the limit, since borrowed quota is reclaimable.
    """
    queue = int(table[row, QUEUE])
    for resource in range(3):
        amount = sign * table[row, column + resource]
        if amount > max(remaining_quota[queue, 3 + resource], 0.0):
            for depth in range(paths.shape[1]):
                if amount > remaining_quota[paths[queue, depth], resource]:
                    return True
                if paths[queue, depth] == queue:
                    break
    return False


@compile_helper
def _find_first_match(
    table: Floats, trees: Ints, static_keys: Floats, rules: Floats, expired_versions: Floats, paths: Ints,
    remaining_quota: Floats, tree: int, max_status: int,
) -> int:  # fmt: skip
    """Return the first row of `tree` within its queue's limits and with a status of at most `max_status`, or 0.

    If `max_status` is negative, return the first row that exceeds a limit instead.
    """
    row, offset = trees[ROOT, tree], SUBTREE
    while row:
        if max_status >= 0:
            is_match = (
                not _is_over_limit(table, row, offset + QUOTA, 1, paths, remaining_quota)
                and get_status(table, trees, static_keys, rules, expired_versions, row, offset) <= max_status
            )
        else:
            is_match = _is_over_limit(table, row, offset + NEGATED_QUOTA, -1, paths, remaining_quota)
        if is_match and offset == OWN:
            break
        if is_match:
            row, offset = (int(table[row, LEFT]), SUBTREE) if table[row, LEFT] else (row, OWN)
        elif offset == OWN and table[row, RIGHT]:
            row, offset = int(table[row, RIGHT]), SUBTREE
        else:  # continue at the in-order successor of the subtree
            while table[int(table[row, PARENT]), RIGHT] == row:
                row = int(table[row, PARENT])
            row, offset = int(table[row, PARENT]), OWN
    return int(row)


@compile_inline_kernel
def select_first_row(
    table: Floats, trees: Ints, static_keys: Floats, rules: Floats, expired_versions: Floats, shares: Floats,
    paths: Ints, remaining_quota: Floats, tree_count: int, max_status: int, uses_fair_share: bool,
) -> int:  # fmt: skip
    """Return the first row within its queue's limits and with a status of at most `max_status`, or 0."""
    best_row = 0
    for tree in range(tree_count):
        if trees[MIN_STATUS, tree] > max_status or (
            best_row and not is_ahead(table, trees[FIRST, tree], best_row, shares, paths, uses_fair_share)
        ):
            continue
        row = _find_first_match(
            table, trees, static_keys, rules, expired_versions, paths, remaining_quota, tree, max_status
        )
        if row and (not best_row or is_ahead(table, row, best_row, shares, paths, uses_fair_share)):
            best_row = row
    return best_row


@compile_inline_kernel
def find_first_over_limit(
    table: Floats, trees: Ints, static_keys: Floats, rules: Floats, expired_versions: Floats, paths: Ints,
    remaining_quota: Floats, tree_count: int, first_rows: Ints,
) -> None:  # fmt: skip
    """For each queue whose element of `first_rows` is 0, store there its first row that exceeds a limit, if any."""
    for tree in range(tree_count):
        first_row = first_rows[trees[TREE_QUEUE, tree]]
        if first_row >= 0:
            row = _find_first_match(
                table, trees, static_keys, rules, expired_versions, paths, remaining_quota, tree, -1
            )
            if row and (not first_row or _is_ahead_in_queue(table, row, first_row)):
                first_rows[trees[TREE_QUEUE, tree]] = row
