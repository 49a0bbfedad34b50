"""How files travel to a worker and back, as plain bytes. Neither side trusts the other's.

The coordinator keeps one `Packer` for a run. Its methods block, and threads may share it:

    packer = Packer(cwd, environment, skipped=[store.home])
    parcel = packer.pack()              # for a reader
    parcel = packer.pack(task.cwd)      # for a call that has a local worktree
    send(parcel.id, parcel.data)        # the same state gives the same id and bytes

The worker keeps one `Checkouts` for its clone, and closes it when it ends:

    checkouts = Checkouts(clone, folder, environment)
    async with checkouts.open(data, shared=is_reader) as checkout:
        ...                             # the agent works in checkout.cwd
        edits = checkout.edits()        # after a worktree call; it blocks
        checkout.changed()              # after a reader: the paths that it should have left alone
    send(edits, str(checkout.root))

The coordinator then has:

    packer.put_edits(parcel.root, edits)
    paths = PathMap(workers_root, str(parcel.root))
    paths.tool(event), paths.access(access), paths.text(answer)

What cannot be made faithful raises `Refused`, with the reason and the next step.

Unpushed commits, the index and the files that git does not ignore travel, with those that
`.worktreeinclude` names. Secret-looking files never do, in either direction: `parcel.withheld` and
the result of `put_edits` name them. On the worker HEAD is detached, and branches are the clone's
own. Commits that an agent makes there come back as uncommitted edits.
"""

from flowtape._recorder.workspace.transfer.checkouts import Checkouts
from flowtape._recorder.workspace.transfer.pack import PackedFiles, Packer
from flowtape._recorder.workspace.transfer.path_map import PathMap
from flowtape._recorder.workspace.transfer.unpack import Checkout
from flowtape._recorder.workspace.transfer.wire import Refused, id_of

__all__ = ["Checkout", "Checkouts", "PackedFiles", "Packer", "PathMap", "Refused", "id_of"]
