//! Launches. The kernel must perform them, so each is decided before and checked after.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use box_core::launch::{Launch, LaunchPermit, Lineage, Process};
use box_core::paths::BOX_MOUNT;
use box_core::{FileOperation, Outcome};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, fstatat};
use nix::unistd::{AccessFlags, Pid, faccessat};

use super::call::{Call, Reply, Result};
use super::object::{Name, Object, Origin, identity};
use super::processes::{Expected, Image, Verdict, clear_lineage, has_lineage, mark_lineage};
use crate::{family, init};

// The kernel's own limits.
const MAX_ARGUMENT: usize = 32 * 4096;
const MAX_ARGUMENTS: usize = 6 << 20;
const MAX_INTERPRETERS: usize = 5;
const SHEBANG_BYTES: u64 = 256;

/// How far up the launch that a process descends from is looked for.
const MAX_FORKS: usize = 8;
const PRUNE_EVERY: usize = 4096;

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

impl Call<'_> {
    pub(super) fn launch(&self, name: &Name, argv: u64, flags: i32) -> Result<Reply> {
        let still = self.mediator.fixtures.still();
        // A failed probe of PATH ends here, with no event.
        let (mut program, links) = self.runnable(name, flags)?;
        let mut words = self.arguments(argv)?;
        let lineage = self.lineage(&program)?;
        let launch = self.describe_launch(&name.path, &program, &links, &words, lineage)?;
        let is_box = program.origin == Origin::Named
            && (program.path == Path::new(BOX_MOUNT).join(init::BINARY)
                || self.mediator.rules.view().tools.contains(&program.path)
                || self.is_own_binary(&program));

        // For a script, the kernel puts its interpreter and its path in front of the arguments.
        let mut interpreters = Vec::new();
        while let Some(mut line) = self.shebang(&program) {
            if interpreters.len() == MAX_INTERPRETERS {
                return Err(Errno::ELOOP);
            }
            let path = line[0].clone();
            let (next, links) = self.runnable(&Name { directory: libc::AT_FDCWD, path: path.clone() }, 0)?;
            if interpreters.is_empty() {
                words[0] = script_argument(name);
            }
            line.append(&mut words);
            (program, words) = (next, line);
            interpreters.push(self.describe_launch(&path, &program, &links, &words, lineage)?);
        }
        drop(still);

        let (pid, pidfd) = self.process()?;
        let launch = Launch { process: Some(self.place_in_tree(pid)), ..launch };
        let before = self.image()?;
        self.confirm()?;
        // `box` only asks the supervisor for things, and each of those is decided.
        let permit = if is_box { None } else { Some(self.decide_launch(&launch, &interpreters)?) };
        let marked = permit.as_ref().is_some_and(|permit| permit.covers_descendants) && !has_lineage(pid);
        if marked {
            mark_lineage(pid)?;
        }
        let after = Image { program: identity(&program.stat), words };
        self.mediator.processes.expect(
            pid,
            pidfd,
            Expected { thread: self.tid, before, after, permit, marked },
        )?;
        Ok(Reply::Continue)
    }

    /// With no mounts it is at its path on the host, where it could be replaced.
    fn is_own_binary(&self, program: &Object) -> bool {
        self.mediator.annex().is_some_and(|annex| annex.binary == program.path)
            && fstatat(&self.mediator.proc, "self/exe", AtFlags::empty())
                .is_ok_and(|own| identity(&own) == identity(&program.stat))
    }

    fn decide_launch(&self, launch: &Launch, interpreters: &[Launch]) -> Result<LaunchPermit> {
        let mediator = self.mediator;
        let answers = self.launch_answers(self.tid);
        let permit = mediator.actor.decide_launch(launch, interpreters, &mediator.rules, answers.as_ref());
        if let Some(answers) = answers.filter(|answers| permit.is_ok() && !answers.is_empty()) {
            self.remember_approval(self.tid, answers);
        }
        permit.map_err(|denial| self.explain(&denial))
    }

    fn runnable(&self, name: &Name, flags: i32) -> Result<(Object, Vec<PathBuf>)> {
        let (program, links) = self.object_at(name, flags)?;
        if !program.is(libc::S_IFREG) {
            return Err(if program.is(libc::S_IFLNK) { Errno::ELOOP } else { Errno::EACCES });
        }
        faccessat(
            &self.mediator.own_descriptors,
            &*program.handle(),
            AccessFlags::X_OK,
            AtFlags::AT_EACCESS,
        )?;
        self.load(&program)?;
        Ok((program, links))
    }

    /// Running a program reads it, and a debugger can then read it out.
    fn load(&self, program: &Object) -> Result<()> {
        if self.mediator.annex().is_some()
            && program.path.as_os_str().as_bytes().starts_with(b"/memfd:")
            && program.stat.st_nlink == 0
        {
            return Ok(());
        }
        let mut permits = self.permits()?;
        permits.need(FileOperation::ReadContent, &program.path)?;
        permits.perform(Outcome::Completed, || Ok(()))
    }

    fn describe_launch(
        &self,
        written: &[u8],
        program: &Object,
        links: &[PathBuf],
        words: &[Vec<u8>],
        lineage: Lineage,
    ) -> Result<Launch> {
        let rules = &self.mediator.rules;
        let written = if written.is_empty() { program.path.as_os_str().as_bytes() } else { written };
        Ok(Launch {
            name: text(base_name(written)),
            path: program.path.clone(),
            args: words.iter().skip(1).map(|word| text(word)).collect(),
            cwd: OsString::from_vec(
                self.base_path(libc::AT_FDCWD)
                    .or_else(|_| self.describe(self.base(libc::AT_FDCWD)?.as_fd()))?,
            )
            .into(),
            writable: program.origin != Origin::Named
                || links.iter().chain([&program.path]).any(|path| rules.is_writable(path)),
            lineage,
            process: None,
        })
    }

    /// Its place in the tree of launches, where a process that has only forked is passed over.
    fn place_in_tree(&self, pid: Pid) -> Process {
        let launchers = &self.mediator.launchers;
        let depth = if launchers.lock().is_empty() { 0 } else { MAX_FORKS };
        let mut ancestors = family::ancestors(pid).take(depth);
        let parent = ancestors.find(|own| launchers.lock().contains(own));
        let mut launchers = launchers.lock();
        if launchers.len() % PRUNE_EVERY == PRUNE_EVERY - 1 {
            launchers.retain(|&own| kill(own, None).is_ok());
        }
        launchers.insert(pid);
        Process { pid: pid.as_raw(), parent: parent.map(Pid::as_raw) }
    }

    fn lineage(&self, program: &Object) -> Result<Lineage> {
        // `#!/usr/bin/env node` starts the command in two steps.
        let through_env = || self.program_path().is_ok_and(|program| program == b"/usr/bin/env");
        let is_script = || self.shebang(program).is_some();
        Ok(if self.mediator.processes.is_command(self.tid, &program.path, is_script, through_env) {
            Lineage::Command
        } else if has_lineage(self.tid) {
            Lineage::Descendant
        } else {
            Lineage::Other
        })
    }

    /// Never empty: like the kernel, it supplies an `argv[0]` where there is none.
    fn arguments(&self, mut address: u64) -> Result<Vec<Vec<u8>>> {
        let (mut words, mut size) = (Vec::new(), 0);
        'pointers: while address != 0 {
            let mut pointers = self.page(address, 512)?;
            if pointers.len() < 8 {
                pointers = self.bytes(address, 8)?;
            }
            for pointer in pointers.as_chunks::<8>().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)) {
                if pointer == 0 {
                    break 'pointers;
                }
                let word = self.string(pointer, MAX_ARGUMENT, Errno::E2BIG)?;
                size += word.len() + 9;
                if size > MAX_ARGUMENTS {
                    return Err(Errno::E2BIG);
                }
                words.push(word);
                address += 8;
            }
        }
        if words.is_empty() {
            words.push(Vec::new());
        }
        Ok(words)
    }

    /// A script's interpreter, and its argument if it has one.
    fn shebang(&self, program: &Object) -> Option<Vec<Vec<u8>>> {
        let file = self.mediator.reopen(&program.fd, OFlag::O_NONBLOCK).ok()?;
        let mut head = Vec::with_capacity(SHEBANG_BYTES as usize);
        File::from(file).take(SHEBANG_BYTES).read_to_end(&mut head).ok()?;
        let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n' || byte == 0).next()?;
        let blank = |byte: &u8| *byte == b' ' || *byte == b'\t';
        let trim = |text: &[u8]| {
            let (start, end) = (text.iter().position(|b| !blank(b))?, text.iter().rposition(|b| !blank(b))?);
            Some(text[start..=end].to_vec())
        };
        Some(trim(line)?.splitn(2, blank).filter_map(trim).collect())
    }

    /// What the caller's process is running now.
    fn image(&self) -> Result<Image> {
        let program = identity(&fstatat(&self.mediator.proc, &*self.proc_name("exe"), AtFlags::empty())?);
        let line = self.proc_file("cmdline")?;
        let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0);
        Ok(Image { program, words: words.map(<[u8]>::to_vec).collect() })
    }

    /// If the caller has a launch outstanding, finds out what came of it. Another thread could have
    /// changed the path or the arguments after they were read.
    pub(super) fn check_launch(&self) -> Result<()> {
        let processes = &self.mediator.processes;
        let Some((pid, expected)) = processes.outstanding(self.tid) else { return Ok(()) };
        let now = self.image();
        let verdict = match &now {
            Ok(now) if *now == expected.after => Verdict::Started,
            Ok(now) if *now == expected.before && self.tid == expected.thread => Verdict::Failed,
            // Another thread's launch is still under way.
            Ok(now) if *now == expected.before => Verdict::Undecided,
            _ => Verdict::Failed,
        };
        let substituted = !now.as_ref().is_ok_and(|now| *now == expected.after || *now == expected.before);
        let cleared = if verdict == Verdict::Failed && expected.marked { clear_lineage(pid) } else { Ok(()) };
        processes.settle(pid, expected, verdict);
        let checked = cleared.and_then(|()| {
            if substituted {
                processes.started(pid, self.decide_substitute(&now?)?);
            }
            Ok(())
        });
        // This check is not made again, so any failure ends the process, by a way that needs no
        // descriptor. While its call waits, the pid is still its own.
        if checked.is_err() && self.confirm().is_ok() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        checked
    }

    fn decide_substitute(&self, now: &Image) -> Result<LaunchPermit> {
        let exe = openat(
            &self.mediator.proc,
            &*self.proc_name("exe"),
            OFlag::O_PATH | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        let lineage = if has_lineage(self.tid) { Lineage::Descendant } else { Lineage::Other };
        let program = self.identify(exe)?;
        let launch = self.describe_launch(b"", &program, &[], &now.words, lineage)?;
        self.load(&program)?;
        self.decide_launch(&launch, &[])
    }

    /// Logs the status before the process ends, and so before its parent can act on it.
    pub(super) fn exit(&self, status: i32) -> Reply {
        if let Ok((pid, _)) = self.process()
            && self.confirm().is_ok()
        {
            self.mediator.processes.exited(pid, status);
        }
        Reply::Continue
    }
}

/// The path by which the kernel tells an interpreter of its script.
fn script_argument(name: &Name) -> Vec<u8> {
    let path = Path::new(OsStr::from_bytes(&name.path));
    if name.directory == libc::AT_FDCWD || path.is_absolute() {
        return name.path.clone();
    }
    let descriptor = format!("/dev/fd/{}", name.directory).into_bytes();
    if name.path.is_empty() { descriptor } else { [&descriptor, &b"/"[..], &name.path].concat() }
}
