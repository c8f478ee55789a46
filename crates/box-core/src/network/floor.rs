//! The addresses that no wildcard can permit.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Reason;
use crate::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Public,
    /// Loopback and private ranges, which `network.allow_private` can lift.
    Private,
    /// Link-local, metadata and reserved addresses, which nothing lifts.
    Never,
}

/// Why `address` must not be dialled, if it must not.
pub fn refusal(address: IpAddr, may_be_private: bool) -> Option<Reason> {
    explain(spellings(address).into_iter().map(reach).max()?, may_be_private)
}

/// For a name that only an upstream proxy can resolve.
pub fn refusal_by_name(host: &Host, may_be_private: bool) -> Option<Reason> {
    let reach = match host.as_str().rsplit_once('.') {
        _ if ["metadata", "metadata.google.internal", "metadata.goog"].contains(&host.as_str()) => {
            Reach::Never
        }
        _ if host.as_str().starts_with("instance-data") => Reach::Never,
        None | Some((_, "localhost" | "local" | "internal" | "localdomain")) => Reach::Private,
        Some(_) => Reach::Public,
    };
    explain(reach, may_be_private)
}

pub fn unnamed_loopback() -> Reason {
    Reason::new(
        "address_floor",
        "The host's loopback is reached only by a permit that names `host.box.internal`.",
    )
}

fn explain(reach: Reach, may_be_private: bool) -> Option<Reason> {
    let why = match reach {
        Reach::Public => return None,
        Reach::Private if may_be_private => return None,
        Reach::Private => {
            "a loopback or private address. To allow that, add the host to `[network] allow_private`"
        }
        Reach::Never => "a link-local, metadata or reserved address, which is never reachable",
    };
    Some(Reason::new("address_floor", format!("The host is at {why}.")))
}

/// The address, followed by the IPv4 address that it would be translated to, if any.
pub fn spellings(address: IpAddr) -> Vec<IpAddr> {
    let address = address.to_canonical();
    let IpAddr::V6(v6) = address else { return vec![address] };
    let embedded = match v6.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => None,
        [0, 0, 0, 0, 0 | 0xffff, 0, high, low] | [0x64, 0xff9b, .., high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
        }
        _ => None,
    };
    [address].into_iter().chain(embedded).collect()
}

fn reach(address: IpAddr) -> Reach {
    match address {
        IpAddr::V4(address) => reach_v4(address),
        IpAddr::V6(address) => reach_v6(address),
    }
}

fn reach_v4(address: Ipv4Addr) -> Reach {
    match address.octets() {
        // The last three are the metadata services of Alibaba, Azure and Oracle.
        [0 | 224.., ..] | [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, _] => {
            Reach::Never
        }
        [10 | 127, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18 | 19, ..] => {
            Reach::Private
        }
        _ => Reach::Public,
    }
}

fn reach_v6(address: Ipv6Addr) -> Reach {
    match address.segments() {
        // The last five are the metadata services of AWS, Google, Oracle, Scaleway and Akamai.
        [0, 0, 0, 0, 0, 0, 0, 0]
        | [0xfe80..=0xfebf | 0xff00.., ..]
        | [0xfd00, 0xec2, ..]
        | [0xfd20, 0xce, ..]
        | [0xfd00, 0xc1, .., 0xa9fe, 0xa9fe]
        | [0xfd00, 0x42, .., 0x42]
        | [0xfd00, 0xa9fe, 0xa9fe, ..] => Reach::Never,
        [0, 0, 0, 0, 0, 0, 0, 1] | [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] | [0x64, 0xff9b, 1, ..] => {
            Reach::Private
        }
        _ => Reach::Public,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each address is refused by default, and with `allow_private`. Nothing is dialled.
    fn assert_refused(addresses: &str, expected: [bool; 2]) {
        for address in addresses.split_whitespace() {
            let refused = [false, true].map(|lifted| refusal(address.parse().unwrap(), lifted).is_some());
            assert_eq!(refused, expected, "{address}");
        }
    }

    #[test]
    fn a_name_that_cannot_be_resolved_is_judged_by_its_domain() {
        for (name, expected) in [
            ("example.com", [false, false]),
            ("localhost", [true, false]),
            ("wiki.internal", [true, false]),
            ("metadata.google.internal", [true, true]),
        ] {
            let host = Host::parse(name).unwrap();
            assert_eq!(
                [false, true].map(|lifted| refusal_by_name(&host, lifted).is_some()),
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn public_addresses_pass() {
        assert_refused("203.0.113.7 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::cb00:7107", [false, false]);
    }

    #[test]
    fn private_addresses_need_allow_private() {
        let addresses = "127.0.0.1 127.9.9.9 10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 198.18.0.9 ::1 fd12::1 \
                         ::ffff:10.0.0.1 64:ff9b::a00:1 2002:7f00:1:: ::127.0.0.1";
        assert_refused(addresses, [true, false]);
    }

    #[test]
    fn link_local_and_metadata_addresses_are_never_reachable() {
        let addresses = "169.254.169.254 100.100.100.200 168.63.129.16 0.0.0.0 224.0.0.1 255.255.255.255 :: \
                         fe80::1 ff02::1 fd00:ec2::254 fd00:42::42 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::";
        assert_refused(addresses, [true, true]);
    }
}
