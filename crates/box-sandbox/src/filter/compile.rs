//! Compiles rules to classic BPF, as a binary search on the call's number.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int,
    c_long, seccomp_data, sock_filter,
};

// From linux/audit.h: the machine, marked as 64-bit and little-endian.
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = libc::EM_X86_64 as u32 | 0xc000_0000;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = libc::EM_AARCH64 as u32 | 0xc000_0000;

#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Allow,
    /// Wait for the mediator.
    Stop,
    Fail(c_int),
}

/// Compares 32 bits of an argument. For an `int`, the kernel too ignores the upper half.
#[derive(Clone, Copy)]
pub(super) struct Test {
    offset: u32,
    mask: u32,
    value: u32,
    equal: bool,
}

impl Test {
    pub fn masked(argument: u32, mask: c_int, value: c_int) -> Self {
        let offset = offset_of!(seccomp_data, args) as u32 + 8 * argument;
        Self { offset, mask: mask as u32, value: value as u32, equal: true }
    }

    pub fn equals(argument: u32, value: c_int) -> Self {
        Self::masked(argument, -1, value)
    }

    pub fn any_bit(argument: u32, bits: c_int) -> Self {
        Self { equal: false, ..Self::masked(argument, bits, 0) }
    }

    pub fn any_high_bit(argument: u32) -> Self {
        let low = Self::any_bit(argument, -1);
        Self { offset: low.offset + 4, ..low }
    }
}

pub(super) struct Rule {
    pub call: c_long,
    pub tests: Vec<Test>,
    pub verdict: Verdict,
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn finish(verdict: Verdict) -> sock_filter {
    statement(
        BPF_RET | BPF_K,
        match verdict {
            Verdict::Allow => libc::SECCOMP_RET_ALLOW,
            Verdict::Stop => libc::SECCOMP_RET_USER_NOTIF,
            Verdict::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        },
    )
}

/// Runs `body`, which must end in a return, if the comparison comes out as `wanted`.
fn when(comparison: u32, value: u32, wanted: bool, body: Vec<sock_filter>) -> Vec<sock_filter> {
    let branch = |skip: u8, enter: u8| {
        let (jt, jf) = if wanted { (enter, skip) } else { (skip, enter) };
        sock_filter { jt, jf, ..statement(BPF_JMP | comparison | BPF_K, value) }
    };
    let mut code = match u8::try_from(body.len()) {
        Ok(length) => vec![branch(length, 0)],
        Err(_) => vec![branch(0, 1), statement(BPF_JMP | BPF_JA, body.len() as u32)],
    };
    code.extend(body);
    code
}

fn one_call(rules: &[Rule]) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for rule in rules {
        code.extend(rule.tests.iter().fold(vec![finish(rule.verdict)], |body, test| {
            let mut code = vec![load(test.offset)];
            if test.mask != u32::MAX {
                code.push(statement(BPF_ALU | BPF_AND | BPF_K, test.mask));
            }
            code.extend(when(BPF_JEQ, test.value, test.equal, body));
            code
        }));
        if rule.tests.is_empty() {
            return code;
        }
    }
    code.push(finish(Verdict::Allow));
    code
}

fn search(calls: &[&[Rule]]) -> Vec<sock_filter> {
    let number = |rules: &[Rule]| rules[0].call as u32;
    if calls.len() <= 6 {
        let each = calls.iter().flat_map(|rules| when(BPF_JEQ, number(rules), true, one_call(rules)));
        return each.chain([finish(Verdict::Allow)]).collect();
    }
    let (low, high) = calls.split_at(calls.len() / 2);
    [when(BPF_JGE, number(high[0]), true, search(high)), search(low)].concat()
}

/// Calls of another architecture, and those above `highest` (x32's among them), do not exist.
pub(super) fn compile(mut rules: Vec<Rule>, highest: c_long) -> Vec<sock_filter> {
    rules.sort_by_key(|rule| rule.call);
    let calls: Vec<_> = rules.chunk_by(|a, b| a.call == b.call).collect();
    let absent = || vec![finish(Verdict::Fail(libc::ENOSYS))];
    [
        vec![load(offset_of!(seccomp_data, arch) as u32)],
        when(BPF_JEQ, ARCHITECTURE, false, absent()),
        vec![load(offset_of!(seccomp_data, nr) as u32)],
        when(BPF_JGE, highest as u32 + 1, true, absent()),
        search(&calls),
    ]
    .concat()
}
