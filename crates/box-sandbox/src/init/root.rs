//! What a sandbox's root holds: the system runtime, scratch space and the plan's view.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use box_core::paths::{
    BOX_MOUNT, CPU_TREE, DEVICES, ETC, SCRATCH, SYSTEM_BUNDLES, SYSTEM_TREES, VERSIONED_ETC, is_system,
    within,
};
use box_core::view::View;
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use nix::fcntl::OFlag;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chdir, fchdir, pivot_root};

use super::tree::{Tree, pin};
use super::{BINARY, furniture};
use crate::error::During;
use crate::protocol::Plan;
use crate::{SetupError, sys};

const WRITABLE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;

/// The tree, the `box` binary on the host, and the sandbox's copy of the system's roots.
pub(super) struct Root(Tree, OwnedFd, Option<File>);

pub(super) struct BareRoot(Tree);

impl BareRoot {
    /// An empty root with `/proc`, which a container may refuse where it gives all else.
    pub fn new() -> Result<Self, SetupError> {
        umask(Mode::empty());
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)
            .during("making mounts private")?;
        // Mounted on top of the old root, the new one is reached only through its descriptor, and
        // absolute paths go on meaning the host's until the pivot.
        let root =
            sys::mount::create(c"tmpfs", &[(c"mode", c"0755")], WRITABLE).during("creating the root")?;
        pin(Path::new("/"))
            .and_then(|old| sys::mount::attach(root.as_fd(), old.as_fd()))
            .during("mounting the root")?;
        let tree = Tree::new(root);
        tree.create("/proc", c"proc", &[], WRITABLE | MOUNT_ATTR_NOEXEC)?;
        Ok(Self(tree))
    }

    /// The part that is the same in every sandbox.
    pub fn with_system(self) -> Result<Root, SetupError> {
        let binary = std::env::current_exe().and_then(|path| Ok(pin(&path)?));
        let mut root =
            Root(self.0, binary.during("opening the box binary, which may have been replaced")?, None);

        for tree in SYSTEM_TREES.iter().chain(&[CPU_TREE]) {
            root.show(Path::new(tree))?;
        }
        let versioned = std::fs::read_dir("/etc").into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            VERSIONED_ETC.iter().any(|stem| name.starts_with(stem)).then_some(name)
        });
        for name in ETC.split(' ').map(String::from).chain(versioned) {
            root.show(&Path::new("/etc").join(name))?;
        }

        root.2 = root.copy_system_roots()?;

        let tree = &mut root.0;
        for device in DEVICES {
            tree.host(Path::new(device), MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY)?;
        }
        let terminals = [(c"mode", c"0620"), (c"ptmxmode", c"0666")];
        tree.create("/dev/pts", c"devpts", &terminals, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC)?;
        for scratch in SCRATCH {
            tree.create(scratch, c"tmpfs", &[(c"mode", c"1777")], WRITABLE)?;
        }
        for (link, target) in [
            ("/dev/ptmx", "pts/ptmx"),
            ("/dev/fd", "/proc/self/fd"),
            ("/dev/stdin", "/proc/self/fd/0"),
            ("/dev/stdout", "/proc/self/fd/1"),
            ("/dev/stderr", "/proc/self/fd/2"),
            ("/etc/mtab", "/proc/self/mounts"),
        ] {
            tree.link(link, target)?;
        }

        tree.bind(&root.1, &Path::new(BOX_MOUNT).join(BINARY), READ_ONLY)?;
        Ok(root)
    }
}

impl Root {
    /// Some clients read no variable, so the system's bundle is covered by a copy that can be added to.
    fn copy_system_roots(&self) -> Result<Option<File>, SetupError> {
        let Some(real) = SYSTEM_BUNDLES.iter().find_map(|bundle| Path::new(bundle).canonicalize().ok())
        else {
            return Ok(None);
        };
        let (Ok(roots), Ok(point)) = (std::fs::read(&real), self.0.existing(&real, OFlag::empty())) else {
            return Ok(None);
        };
        // A small limit on the size of files is no reason not to start.
        let Ok(copy) = self.0.write(Path::new(BOX_MOUNT).join(furniture::SYSTEM_ROOTS), roots) else {
            return Ok(None);
        };
        let cover = || {
            let mount = sys::mount::copy(copy.as_fd())?;
            sys::mount::restrict(mount.as_fd(), READ_ONLY, false)?;
            sys::mount::attach(mount.as_fd(), point.as_fd())
        };
        cover().during("covering the system's roots").map(|()| Some(copy))
    }

    /// Shows a system path if the host has it. A link into the system runtime stays a link.
    fn show(&mut self, path: &Path) -> Result<(), SetupError> {
        if let Ok(source) = pin(path) {
            return self.0.bind(&source, path, READ_ONLY);
        }
        let Ok(real) = path.canonicalize() else { return Ok(()) };
        if is_system(&real) {
            self.0.link(path, real)
        } else {
            self.0.bind(&pin(&real).during(format_args!("opening {}", real.display()))?, path, READ_ONLY)
        }
    }

    /// Adds the plan's view and makes the result this process's root.
    pub fn complete(mut self, plan: &Plan) -> Result<OwnedFd, SetupError> {
        furniture::write(&self.0, plan)?;
        if let Some(mut bundle) = self.2.as_ref() {
            write!(bundle, "\n{}", plan.anchors.pem).during("adding to the system's roots")?;
        }
        self.mount_view(&plan.view)?;
        // A file that is open for writing would keep the root from being sealed.
        drop(self.2);
        let tree = self.0;
        let cwd = Path::new(&plan.program.cwd);
        tree.directory(cwd).during(format_args!("making the working directory {}", cwd.display()))?;
        fchdir(&tree.root)
            .and_then(|()| pivot_root(".", "."))
            .and_then(|()| umount2(".", MntFlags::MNT_DETACH))
            .and_then(|()| chdir("/"))
            .during("leaving the host's root")?;
        pin(Path::new("/")).during("opening the new root")
    }

    fn mount_view(&mut self, view: &View) -> Result<(), SetupError> {
        let tree = &mut self.0;
        tree.bind(&pin(&view.private_home).during("opening the private home")?, &view.home, WRITABLE)?;
        if let Some((installed, place)) = &view.package {
            tree.bind(&pin(installed).during("opening the server's package")?, place, WRITABLE)?;
        }

        // In path order, so that a mount inside a cover inside a mount comes out on top.
        let mounts = view.mounts.iter().map(|mount| (&mount.path, Some(mount.writable)));
        let mut layers: Vec<_> = mounts.chain(view.hidden.iter().map(|path| (path, None))).collect();
        layers.sort();
        let mut covers = Vec::new();
        for (path, writable) in layers {
            match writable {
                Some(writable) => {
                    let attributes = if writable { WRITABLE } else { READ_ONLY };
                    let devices = if within(path, "/dev") { MOUNT_ATTR_NODEV } else { 0 };
                    tree.host(path, attributes & !devices)?;
                }
                None if pin(path).is_err() => {}
                None if path.is_dir() => covers.push(tree.cover(path, WRITABLE)?),
                // A device on a `nodev` mount cannot be opened.
                None => {
                    tree.bind(&pin(Path::new("/dev/null")).during("opening /dev/null")?, path, READ_ONLY)?
                }
            }
        }
        for cover in covers {
            sys::mount::restrict(cover.as_fd(), READ_ONLY, false).during("sealing a hidden directory")?;
        }
        view.tools.iter().try_for_each(|program| tree.bind(&self.1, program, READ_ONLY))?;
        view.links.iter().try_for_each(|link| tree.link(&link.path, &link.target))
    }
}
