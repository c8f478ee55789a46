//! What a sandbox sends on its socket: a start, and then controls.
#![no_main]

#[expect(dead_code, reason = "only a start comes from a sandbox")]
#[path = "../crates/box-cli/src/protocol.rs"]
mod protocol;

use std::io::Write;
use std::os::unix::net::UnixStream;

use box_sandbox::{Channel, Control};

fn receive(bytes: &[u8]) -> Option<protocol::Start> {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).unwrap();
    drop(theirs);
    let channel = Channel::new(ours);
    let start = channel.receive().ok()??.0;
    while let Ok(Some(_)) = channel.receive::<Control>() {}
    Some(start)
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for start in [receive(bytes), receive(&framed(bytes))].into_iter().flatten() {
        let once = serde_json::to_vec(&start).unwrap();
        assert_eq!(serde_json::to_vec(&receive(&framed(&once)).unwrap()).unwrap(), once);
    }
});
