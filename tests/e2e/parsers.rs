//! The fuzz targets' properties, on seeded mutations of their seeds. `faithfulness.rs` does the same for paths.

use std::fs;

use crate::support::Project;

fn mutations(target: &str, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let directory = format!("{}/../../fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
    let mut seeds: Vec<_> =
        fs::read_dir(directory).unwrap().map(|own| fs::read(own.unwrap().path()).unwrap()).collect();
    seeds.sort();
    let mut random = fastrand::Rng::with_seed(11);
    (0..count).map(move |_| {
        let mut bytes = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(..4) {
            let (donor, at) = (random.choice(&seeds).unwrap(), random.usize(..=bytes.len()));
            let (from, end) = (random.usize(..donor.len()), bytes.len().min(at + random.usize(..4)));
            let piece = donor[from..].iter().take(random.usize(..12)).copied();
            bytes.splice(at..end, piece.chain((random.u8(..8) == 0).then(|| random.u8(..))));
        }
        bytes
    })
}

#[test]
fn hosts_and_paths_have_one_spelling() {
    mutations("urls", 200_000).for_each(|bytes| box_gateway::properties::targets(&bytes));
}

#[test]
fn no_cut_hides_a_request() {
    mutations("sniffing", 200_000).for_each(|bytes| box_gateway::properties::sniffing(&bytes));
}

#[test]
fn an_mcp_message_is_read_as_another_parser_reads_it() {
    mutations("mcp", 200_000).for_each(|bytes| box_mcp_broker::properties::frames(&bytes));
}

#[test]
fn nothing_on_the_sandboxs_socket_panics_or_stalls_the_supervisor() {
    let client = r#"
import os, socket, struct
answered = 0
for index, line in enumerate(open("messages")):
    body, own = bytes.fromhex(line), socket.socket(socket.AF_UNIX)
    own.connect(os.path.dirname(os.environ["SSL_CERT_FILE"]) + "/socket")
    length = struct.pack("<I", len(body)) if index % 10 else b""
    socket.send_fds(own, [length + body], [os.open("/dev/null", os.O_RDWR)] * (index % 5))
    own.shutdown(socket.SHUT_WR); own.settimeout(60)
    try: answered += bool(own.makefile("rb").read())
    except ConnectionResetError: answered += 1
    os.closerange(own.detach(), 99)
print(answered)"#;
    let project = Project::new("[mcp.idle]\ncommand = [\"true\"]\n", "");
    let hex = |bytes: Vec<u8>| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "\n";
    project.write("messages", mutations("control", 1000).map(hex).collect::<String>());
    assert_eq!(project.python(client).succeeds(), "1000\n");
    assert_eq!(project.outside("! grep -rs panicked ~/.local/state/box").succeeds(), "");
}
