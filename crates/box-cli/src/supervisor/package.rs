//! Fetches the package of an `npx` or `uvx` server, once, in a sandbox that has nothing to leak.

use std::fs::File;
use std::io::PipeWriter;

use box_core::config::{Containment, PACKAGE_DIRECTORY, Process, Role, Server};
use box_sandbox::{Channel, Starting};

use super::run::Run;
use super::workload::Task;
use crate::box_dir::create_private;
use crate::error::{During, Error};
use crate::protocol::{Event, Start};

impl Run<'_> {
    /// The server's process, which runs the installed program in place of the launcher if it has a package.
    pub(super) fn with_package(
        &self,
        name: &str,
        server: &Server,
        start: &Start,
        errors: &PipeWriter,
        client: &Channel,
    ) -> Result<Process, Error> {
        let mut process = server.process.clone();
        let Some(package) = &server.package else { return Ok(process) };
        let (home, role) = (&self.config.home.real, Role::Installer(name.into()));
        // What is installed knows its own path, so each mode has its own copy.
        let mounted = self.containment == Containment::Namespaces;
        let install_in = |own_home| package.installer(&process, self.caller, home, own_home);
        let instance = install_in(if mounted { home } else { &self.config.box_dir });
        let installer_home = self.config.private_home(&role, &instance);
        let own_home = if mounted { home } else { &installer_home };
        let mut installer = install_in(own_home);
        installer.instance = instance.instance;
        create_private(&installer_home)?;
        // Beside that home, so that only a finished installation can have made it.
        let marker = installer_home.with_added_extension("fetched");
        let lock =
            File::options().create(true).append(true).open(installer_home.with_added_extension("lock"));
        let _lock =
            lock.and_then(|lock| lock.lock().map(|()| lock)).during("cannot lock the server's package")?;
        if !marker.exists() {
            let words = installer.command.iter().map(Into::into).collect();
            let task = Task {
                role,
                process: &installer,
                words,
                cwd: own_home.clone(),
                aliases: Vec::new(),
                secrets: Vec::new(),
            };
            let streams = || {
                Ok::<_, std::io::Error>([
                    File::open("/dev/null")?.into(),
                    errors.try_clone()?.into(),
                    errors.try_clone()?.into(),
                ])
            };
            let workload = self.launch(
                Starting::new(self.containment)?,
                task,
                start,
                streams().during("cannot create a pipe")?,
            )?;
            if !matches!(workload.attend(client, drop)?, Event::Exited { status: 0 }) {
                return Err(Error::NotFetched(name.into()));
            }
            File::create(&marker).during(marker.display())?;
        }
        let installed = installer_home.join(PACKAGE_DIRECTORY);
        process.command =
            package.command(&installed, own_home).ok_or_else(|| Error::NoProgram(name.into()))?;
        (process.package, process.interpreter) = (Some(installed), package.interpreter());
        Ok(process)
    }
}
