//! Makes and removes the private directory of a sandbox in Landlock mode.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use box_core::annex::Annex;
use box_core::paths::{BOX_MOUNT, SCRATCH, SYSTEM_BUNDLES, within};
use box_core::view::View;

use super::tree::{Tree, pin};
use super::{BINARY, furniture};
use crate::SetupError;
use crate::error::During;
use crate::protocol::Plan;

/// Sets `made` as soon as there is something to remove.
pub(super) fn build(plan: &Plan, made: &mut Option<Annex>) -> Result<(), SetupError> {
    let annex = plan.view.annex.as_ref().ok_or(SetupError::Vanished)?;
    let step = format!("making {}", annex.directory.display());
    DirBuilder::new().mode(0o700).create(&annex.directory).during(&step)?;
    *made = Some(annex.clone());
    let (tree, own) = (Tree::new(pin(&annex.directory).during(&step)?), Path::new(BOX_MOUNT));
    SCRATCH.iter().try_for_each(|scratch| tree.directory(Path::new(scratch)).map(drop)).during(&step)?;
    // As `XDG_RUNTIME_DIR` must be.
    fs::set_permissions(annex.place("/tmp"), Permissions::from_mode(0o700)).during(&step)?;
    tree.link(own.join(BINARY), &annex.binary)?;
    furniture::write(&tree, plan)?;
    let bundles: Vec<_> = SYSTEM_BUNDLES.iter().filter(|bundle| Path::new(bundle).exists()).collect();
    let roots = bundles.first().and_then(|bundle| fs::read(bundle).ok()).unwrap_or_default();
    // A small limit on the size of files is no reason not to start.
    if tree
        .write(own.join(furniture::SYSTEM_ROOTS), [&roots, &b"\n"[..], plan.anchors.pem.as_bytes()].concat())
        .is_ok()
    {
        bundles
            .iter()
            .try_for_each(|bundle| tree.link(bundle, annex.place(own.join(furniture::SYSTEM_ROOTS))))?;
    }
    link_home(&plan.view)
}

/// Programs look below `$HOME` for what is granted below the real one, such as `~/.rustup`.
fn link_home(view: &View) -> Result<(), SetupError> {
    let home = Tree::new(pin(&view.private_home).during("opening the private home")?);
    let mut paths: Vec<_> =
        view.mounts.iter().map(|own| &own.path).chain(view.links.iter().map(|own| &own.path)).collect();
    paths.sort();
    paths.dedup_by(|inner, outer| within(inner, outer));
    let below = paths.into_iter().filter_map(|path| Some((path.strip_prefix(&view.home).ok()?, path)));
    below
        .filter(|(rest, _)| rest.file_name().is_some())
        .try_for_each(|(rest, path)| home.link(Path::new("/").join(rest), path))
}

/// No process of the sandbox may be left.
pub(crate) fn remove(annex: &Annex) {
    if fs::remove_dir_all(&annex.directory).is_ok() {
        return;
    }
    // Some programs leave directories that cannot be written. Each is moved to the top, so that no path is too long.
    let (mut directories, mut count) = (vec![annex.directory.clone()], 0);
    while let Some(directory) = directories.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten().collect::<Vec<_>>() {
            count += 1;
            let moved = annex.directory.join(count.to_string());
            if entry.file_type().is_ok_and(|kind| kind.is_dir())
                && fs::set_permissions(entry.path(), Permissions::from_mode(0o700)).is_ok()
                && fs::rename(entry.path(), &moved).is_ok()
            {
                directories.push(moved);
            }
        }
    }
    let _ = fs::remove_dir_all(&annex.directory);
}
