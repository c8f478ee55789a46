//! The manual page and the shells' completions, made from the command line's own definition.

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::arguments::Arguments;
use crate::error::{During, Error};
use crate::output::print;

const END: &str = "\
.SH EXIT STATUS
The workload's, or 128 plus its signal. 125 if the box has failed, 126 if the command was refused, and 127 if it was not found.
.SH FILES
\\fI./box.toml\\fR and the policy that it names; \\fIbox.toml\\fR and \\fIpolicy.dw\\fR in \\fI/etc/box\\fR and \\fI~/.config/box\\fR.
Records, history, logins and what is kept for undo are in \\fI~/.local/state/box\\fR.";

pub fn completions(shell: Shell) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "box", &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// One page, with a section for each command.
pub fn page() -> Result<(), Error> {
    let (mut command, mut page) = (Arguments::command().disable_help_subcommand(true), Vec::new());
    command.build();
    let man = Man::new(command.clone());
    let head = [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
    ];
    head.iter().try_for_each(|render| render(&man, &mut page)).during("cannot make the page")?;
    print(&format!("{}.SH COMMANDS\n{}{END}", String::from_utf8_lossy(&page), sections(&command)))
}

fn sections(command: &clap::Command) -> String {
    let section = |own: &clap::Command| {
        if own.has_subcommands() {
            return sections(own);
        }
        let text = |text: &str| format!("\\&{}", text.replace('\\', "\\e").replace('-', "\\-"));
        let usage = own.clone().render_usage().to_string();
        let arguments = own.get_arguments().filter(|own| !own.is_global_set() && own.get_id() != "help");
        let arguments = arguments.filter_map(|own| {
            Some(format!(".TP\n{}\n{}\n", text(&own.to_string()), text(&own.get_help()?.to_string())))
        });
        let about = own.get_about().map(ToString::to_string).unwrap_or_default();
        format!(
            ".SS {}\n{}\n{}",
            text(usage.trim_start_matches("Usage: ")),
            text(&about),
            arguments.collect::<String>()
        )
    };
    command.get_subcommands().map(section).collect()
}
