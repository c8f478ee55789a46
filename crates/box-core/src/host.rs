//! Host names in their one canonical form, and the patterns that match them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use crate::source::Mistake;

/// The name by which a sandbox reaches the host's loopback.
pub const HOST_LOOPBACK: &str = "host.box.internal";
/// The box's OTLP receiver.
pub const TELEMETRY_HOST: &str = "telemetry.box.internal";

/// A sandbox's own address, where its resolver listens. All of 198.18.0.0/15 is local there.
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The gateway as a proxy. In Landlock mode there is no UDP, without which some programs cannot look a name up.
pub const PROXY_ADDRESS: std::net::SocketAddrV4 =
    std::net::SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 2), 3128);
pub const SANDBOX_NETMASK: Ipv4Addr = Ipv4Addr::new(255, 254, 0, 0);
/// The port in a sandbox that outbound connections are steered to.
pub const GATEWAY_PORT: u16 = 1;

/// If `host[:port]` names the machine's own loopback: the port with its colon, which may be empty.
pub fn after_loopback(place: &str) -> Option<&str> {
    let rest = ["localhost", "127.0.0.1", "[::1]"].into_iter().find_map(|own| place.strip_prefix(own));
    rest.filter(|port| port.is_empty() || port.starts_with(':'))
}

pub fn is_web_port(port: u16) -> bool {
    matches!(port, 80 | 443)
}

/// A lowercase name without a trailing dot, or an address in its shortest form.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host(String);

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Ok(address) = bare.unwrap_or(text).parse::<IpAddr>() {
            return Some(address.into());
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let valid_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
        };
        // A resolver reads `127.1` or `0x7f000001` as an address, which a rule on names would miss.
        let last = name.rsplit('.').next()?;
        let numeric = last.bytes().all(|b| b.is_ascii_digit())
            || last.strip_prefix("0x").is_some_and(|n| n.bytes().all(|b| b.is_ascii_hexdigit()));
        (name.len() <= 253 && !numeric && name.split('.').all(valid_label)).then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    /// With brackets around an IPv6 address.
    pub fn in_url(&self) -> String {
        if self.0.contains(':') { format!("[{self}]") } else { self.0.clone() }
    }

    pub fn with_port(&self, port: u16) -> String {
        format!("{}:{port}", self.in_url())
    }

    /// The start of a URL, without the default port.
    pub fn https_origin(&self, port: u16) -> String {
        format!("https://{}", if port == 443 { self.in_url() } else { self.with_port(port) })
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(address.to_canonical().to_string())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `host[:port]`, where the host may be `*.example.com`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    host: Host,
    subdomains: bool,
    port: Option<u16>,
}

impl HostPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        let invalid = || {
            Mistake::new(
                format!("`{text}` is not a host pattern"),
                "write `example.com`, `*.example.com` or `example.com:8443`, in ASCII, with no scheme",
            )
        };
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !name.contains(':') || name.ends_with(']') => {
                (name, Some(port.parse().ok().filter(|&port| port != 0).ok_or_else(invalid)?))
            }
            _ => (text, None),
        };
        let parent = name.strip_prefix("*.");
        let host = Host::parse(parent.unwrap_or(name)).ok_or_else(invalid)?;
        Ok(Self { host, subdomains: parent.is_some(), port })
    }

    /// With no port in the pattern, every port matches.
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.matches_host(host)
    }

    /// With no port in the pattern, only 80 and 443 match.
    pub fn matches_web(&self, host: &Host, port: u16) -> bool {
        self.matches(host, port) && (self.has_port() || is_web_port(port))
    }

    /// Its host, whether it means the names below that, and its port.
    pub(crate) fn parts(&self) -> (&Host, bool, Option<u16>) {
        (&self.host, self.subdomains, self.port)
    }

    pub(crate) fn is_exact(&self) -> bool {
        !self.subdomains
    }

    pub(crate) fn has_port(&self) -> bool {
        self.port.is_some()
    }

    fn matches_host(&self, host: &Host) -> bool {
        if self.subdomains {
            host.0.strip_suffix(&self.host.0).is_some_and(|sub| sub.ends_with('.'))
        } else {
            *host == self.host
        }
    }

    /// Whether [`Self::matches_web`] holds for both patterns on some host and port.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let ports = |pattern: &Self| pattern.port.map_or([80, 443], |port| [port; 2]);
        ports(self).iter().any(|port| ports(other).contains(port)) && self.shares_host(other)
    }

    /// Whether [`Self::matches_web`] and the other's [`Self::matches`] hold on some host and port.
    pub(crate) fn overlaps_any_port(&self, other: &Self) -> bool {
        if other.has_port() { self.overlaps(other) } else { self.shares_host(other) }
    }

    fn shares_host(&self, other: &Self) -> bool {
        (self.subdomains == other.subdomains && self.host == other.host)
            || (self.subdomains && self.matches_host(&other.host))
            || (other.subdomains && other.matches_host(&self.host))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.subdomains { "*." } else { "" })?;
        f.write_str(&self.port.map_or_else(|| self.host.in_url(), |port| self.host.with_port(port)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_spelling() {
        for (text, canonical) in [
            ("API.Example.com.", Some("api.example.com")),
            ("[::FFFF:1.2.3.4]", Some("1.2.3.4")),
            ("2001:DB8:0::1", Some("2001:db8::1")),
            ("127.1", None),
            ("0x7f000001", None),
            ("2130706433", None),
            ("a..b", None),
            ("a\0.example.com", None),
            ("user@example.com", None),
            ("", None),
        ] {
            assert_eq!(Host::parse(text).as_ref().map(Host::as_str), canonical, "{text}");
        }
    }

    #[test]
    fn a_wildcard_covers_subdomains_only() {
        let pattern = HostPattern::parse("*.example.com").unwrap();
        let matches = |host| pattern.matches(&Host::parse(host).unwrap(), 443);
        assert!(matches("a.b.example.com"));
        assert!(!matches("example.com"));
        assert!(!matches("badexample.com"));
    }
}
