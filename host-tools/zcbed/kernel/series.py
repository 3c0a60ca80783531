"""The kernels that judge a series: its base, and the base with the first N patches."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.kernel.build import ported
from zcbed.kernel.clone import NoSuchCommit, find_commit
from zcbed.kernel.model import KernelRequest, Progress
from zcbed.kernel.ordering import Patch
from zcbed.kernel.patches import load, read_series
from zcbed.kernel.prebuilt import find_image
from zcbed.kernel.record import FORMAT
from zcbed.kernel.shipped import base_fragments
from zcbed.kernel.spec import WORKING_FILES, SourceTree, is_repository, parse_spec
from zcbed.resources import cached, digest


@dataclass(frozen=True)
class Step:
    title: str
    request: KernelRequest
    """For the kernel with this patch and all before it."""


def base_request(request: KernelRequest) -> KernelRequest:
    """The same source and config without the patches."""
    spec = parse_spec(request)
    # Or the verdict would charge a series with the cost of the options that it needs.
    needed = base_fragments(ported(request).patches)
    request = replace(request, fragments=needed + request.fragments)
    if isinstance(spec, SourceTree) and spec.revision is None and find_image(spec.directory):
        # On its own the name would select the user's build, which has another config.
        return replace(request, spec=f"{spec.directory}@{WORKING_FILES}", patches=())
    return replace(request, patches=())


def on_stated_base(request: KernelRequest, progress: Progress) -> KernelRequest:
    """With the commit that `base-commit:` names, if the request names only a repository."""
    if not request.patches:
        return request
    spec = parse_spec(request)
    bare_name = os.path.isdir(os.path.expanduser(request.spec))
    if not (isinstance(spec, SourceTree) and bare_name and is_repository(spec.directory)):
        return request
    patches = read_series(request.patches, progress)
    mails = (mail for patch in patches for mail in (patch.cover, patch.mail))
    stating = next((mail for mail in mails if mail and mail.base_commit), None)
    if not (stating and stating.base_commit):
        return request
    if stating.has_prerequisites:
        progress(f"the series needs other patches on its base; taking {request.spec} as it is")
        return request
    try:
        commit = find_commit(spec.directory, stating.base_commit)
    except NoSuchCommit as error:
        problem = f"the series names its base-commit, but {error}"
        # Whoever saved a mail may have made the tree ready for it.
        if all(patch.origin.exists() for patch in patches):
            progress(f"{problem}; taking it as it is")
            return request
        raise NoSuchCommit(f"{problem}. For another base, name {request.spec}@REV") from error
    progress(f"taking the base-commit {commit[:12]}; for your files, name {request.spec}@.")
    return replace(request, spec=f"{request.spec}@{commit}")


def rereadable(request: KernelRequest) -> KernelRequest:
    """The same request, with a patch that comes through a pipe kept in a file."""
    patches: list[str] = []
    for argument in request.patches:
        piped = Path(argument).is_fifo() or argument.startswith(("/dev/stdin", "/dev/fd/"))
        patches.append(str(_kept({"piped.patch": load(Path(argument))})) if piped else argument)
    return replace(request, patches=tuple(patches))


def series_steps(request: KernelRequest) -> list[Step]:
    """One step for each patch. The requests name files, so their `arguments()` can be typed."""
    steps = []
    files: tuple[str, ...] = ()
    arguments = ported(request).patches
    fragments = base_fragments(arguments)
    for patch in read_series(arguments):
        files += (str(_as_file(patch)),)
        fragments = tuple(dict.fromkeys([*fragments, *map(str, patch.fragments)]))
        so_far = replace(request, patches=files, fragments=fragments + request.fragments)
        steps.append(Step(patch.title, so_far))
    return steps


def _as_file(patch: Patch) -> Path:
    mail = f"Subject: {patch.title}\n\n---\n".encode(errors="replace") + patch.diff
    quilt = {"series": " ".join(["mail.patch", *patch.options]).encode()} if patch.options else {}
    return _kept({**quilt, "mail.patch": mail})


def _kept(files: dict[str, bytes]) -> Path:
    """Put files in the cache, and return the first."""

    def write(entry: Path) -> None:
        for name, content in files.items():
            (entry / name).write_bytes(content)

    return cached("patches", f"{digest(*files, *files.values())}-v{FORMAT}", write) / next(
        iter(files)
    )
