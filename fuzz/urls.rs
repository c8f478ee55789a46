#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| box_gateway::properties::targets(bytes));
