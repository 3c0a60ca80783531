"""From a source, patches and fragments to a kernel in the cache."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel import gcov
from zcbed.kernel.apply import added_lines, apply_patches
from zcbed.kernel.arch import Architecture
from zcbed.kernel.git import split_paths
from zcbed.kernel.model import Kernel, KernelRequest, Progress, Trees
from zcbed.kernel.ordering import Patch
from zcbed.kernel.patches import read_series
from zcbed.kernel.prebuilt import built_modules, load_kernel
from zcbed.kernel.recipe import make_recipe
from zcbed.kernel.record import FORMAT, save_kernel, saved_kernel
from zcbed.kernel.shipped import LATEST, port_of, series_bases, wrong_base
from zcbed.kernel.source import Source, debian_tree, local_tree
from zcbed.kernel.spec import DebianSource, SourceTree, Spec, parse_spec
from zcbed.kernel.workspace import locked_workspace
from zcbed.resources import cache_dir, cached, digest


def build_kernel(
    spec: DebianSource | SourceTree, request: KernelRequest, progress: Progress
) -> Kernel:
    arch = request.architecture
    # The small inputs first: a typo should not wait for a download.
    patches = read_series(ported(request).patches, progress)
    recipe = make_recipe(request, arch, (file for patch in patches for file in patch.fragments))
    compiler = recipe.toolchain.identity(btf=recipe.options.get("DEBUG_INFO_BTF") == "y")
    if request.coverage and request.make_options:
        recipe.toolchain.require_gcov()
    source = _open(spec, progress)
    tree = _patched(source, spec, request, patches)
    trees = Trees(source.store, source.tree, tree)

    changed: dict[str, tuple[int, ...]] = {}
    covered: list[str] = []
    if request.coverage:
        base = source.tree if patches else source.committed_tree or source.tree
        changed = added_lines(source.store, base, tree)
        covered = sorted({*gcov.zerocopy_functions(), *changed})
        tree = gcov.instrument(source.store, tree, covered, arch)

    content = digest(tree, arch.name, repr(recipe.options), compiler, *covered)
    key = f"{content}-v{FORMAT}"

    def build(entry: Path) -> None:
        workspace.build(tree, compiler)
        _keep_products(workspace.obj, arch, entry)
        if request.coverage:
            gcov.keep_notes(workspace.src, workspace.obj, covered, entry / "coverage")
        # The commit and titles are those of the first request, for `zcbed cache` to show.
        kernel = load_kernel(entry / arch.image)
        save_kernel(entry, replace(kernel, commit=source.commit, patches=titles))

    titles = tuple(patch.title for patch in patches)
    entry = cache_dir("kernels") / key
    if entry.is_dir():
        entry.touch()
    else:
        with locked_workspace(source, recipe, progress) as workspace:
            cached("kernels", key, build)
    return replace(
        saved_kernel(entry),
        commit=source.commit,
        patches=titles,
        coverage=entry / "coverage" if request.coverage else None,
        changed_lines=changed,
        trees=trees,
    )


def source_trees(request: KernelRequest, progress: Progress) -> Trees:
    """Without a build."""
    spec = parse_spec(request)
    assert isinstance(spec, DebianSource | SourceTree), "only a source takes patches"
    patches = read_series(ported(request).patches)
    source = _open(spec, progress)
    return Trees(source.store, source.tree, _patched(source, spec, request, patches))


def ported(request: KernelRequest) -> KernelRequest:
    """With each shipped series in the form that fits the request's source."""
    if not any(map(port_of, request.patches)):
        return request
    spec = parse_spec(request)
    if isinstance(spec, SourceTree):
        is_latest = LATEST.fits(_version(_open(spec, lambda _: None)))
    else:
        is_latest = spec == DebianSource(LATEST.debian)
    patches = tuple(port_of(argument) or argument for argument in request.patches)
    return replace(request, patches=patches) if is_latest else request


def _version(source: Source) -> tuple[int, ...]:
    makefile = source.store.read("cat-file", "blob", f"{source.tree}:Makefile")
    return tuple(map(int, re.findall(r"(?m)^(?:VERSION|PATCHLEVEL) = (\d{1,9})", makefile)))


def _open(spec: DebianSource | SourceTree, progress: Progress) -> Source:
    if isinstance(spec, DebianSource):
        return debian_tree(spec.series, progress)
    source = local_tree(spec.directory, spec.revision, progress)
    top = split_paths(source.store.read("ls-tree", "--name-only", "-z", source.tree))
    if not {"Makefile", "Kconfig"} <= set(top):
        raise ZcbedError(f"{spec.directory} is not a kernel source tree: it has no Kconfig")
    return source


def _patched(source: Source, spec: Spec, request: KernelRequest, patches: Sequence[Patch]) -> str:
    if not (bases := series_bases(request.patches)):
        return apply_patches(source.store, source.tree, patches)
    # A series may apply to another version and still not build there, which shows much later.
    version = _version(source)
    for name, choices in bases.items():
        if not any(base.fits(version) for base in choices):
            wanted = ", nor ".join(map(str, choices))
            raise wrong_base(name, choices, f"{request.spec} is not {wanted}")
    try:
        return apply_patches(source.store, source.tree, patches)
    except ZcbedError as error:
        if isinstance(spec, SourceTree):
            raise wrong_base(*next(iter(bases.items())), str(error)) from error
        raise


def _keep_products(obj: Path, arch: Architecture, entry: Path) -> None:
    """Copy, in the layout of a build directory; the next build rewrites the files in place."""
    products = [obj / name for name in (arch.image, "vmlinux", ".config", "modules.order")]
    for product in filter(Path.exists, [*products, *built_modules(obj).values()]):
        copy = entry / product.relative_to(obj)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(product, copy)
