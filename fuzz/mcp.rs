#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| box_mcp_broker::properties::frames(bytes));
