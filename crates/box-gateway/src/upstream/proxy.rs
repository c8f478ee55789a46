//! The proxy that the environment of `box` names. What should go through it never goes around it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use box_core::config::Caller;
use box_core::host::Host;
use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::DialError;
use super::Trust;
use super::dial::connect_to;
use super::dial::{PATIENCE, kept_alive, within};
use crate::directory::Destination;
use crate::stream::Stream;

pub(crate) struct Proxy {
    pub at: Destination,
    pub encrypted: bool,
    pub authorization: Option<HeaderValue>,
}

/// A proxy, or the variable that names one in a way that cannot be used.
type Setting = Option<Result<Proxy, &'static str>>;

pub(crate) struct Proxies {
    http: Setting,
    https: Setting,
    bypass: Vec<String>,
}

impl Proxy {
    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let encrypted = ["http", "https"].iter().position(|known| scheme.eq_ignore_ascii_case(known))? == 1;
        let (user, place) = rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        let authorization = user.map(|user| {
            let mut pair: Vec<_> = percent_decode_str(user).collect();
            pair.extend((!user.contains(':')).then_some(b':'));
            let mut value = HeaderValue::try_from(format!("Basic {}", STANDARD.encode(pair))).ok()?;
            value.set_sensitive(true);
            Some(value)
        });
        let at = Destination::parse(place.trim_end_matches('/'), Some(if encrypted { 443 } else { 80 }))?;
        Some(Self { at, encrypted, authorization: authorization.flatten() })
    }

    pub(crate) async fn reach(&self, trust: &Trust) -> Result<Stream, DialError> {
        let connected = within(PATIENCE, connect_to((self.at.host.as_str(), self.at.port))).await;
        let stream = connected.and_then(kept_alive).map_err(DialError::Proxy)?;
        if self.encrypted {
            trust.secure(stream, &self.at.host, Vec::new()).await.map_err(DialError::Proxy)
        } else {
            Ok(stream)
        }
    }

    /// Asks the proxy at the other end of `stream` for a tunnel to `target`.
    pub(crate) async fn connect(&self, stream: Stream, target: &str) -> Result<Stream, DialError> {
        let failed = |error: hyper::Error| DialError::Proxy(std::io::Error::other(error));
        let mut request = Request::connect(target).header(HOST, target);
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let request = request.body(Empty::<Bytes>::new()).expect("a canonical host is a valid target");
        let mut builder = hyper::client::conn::http1::Builder::new();
        let handshake = builder.title_case_headers(true).handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(failed)?;
        let tunnel = async move {
            let response = sender.send_request(request).await.map_err(failed)?;
            match response.status() {
                status if status.is_success() => super::dial::upgraded(response).await.map_err(failed),
                StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(DialError::ProxyLogin),
                status => Err(DialError::ProxyRefused(status)),
            }
        };
        // The connection's own errors surface through the request.
        let drive = async {
            let _ = connection.with_upgrades().await;
            Ok(())
        };
        tokio::try_join!(tunnel, drive).map(|(stream, ())| stream)
    }
}

impl Proxies {
    pub fn new(caller: &Caller) -> Self {
        let first = |names: &[&'static str]| names.iter().find_map(|&name| Some((name, caller.var(name)?)));
        let setting = |own: [&'static str; 2]| {
            let (name, url) = first(&own).or_else(|| first(&["all_proxy", "ALL_PROXY"]))?;
            Some(url.to_str().and_then(Proxy::parse).ok_or(name))
        };
        let bypass =
            first(&["no_proxy", "NO_PROXY"]).map(|(_, list)| list.to_string_lossy()).unwrap_or_default();
        Self {
            http: setting(["http_proxy", "HTTP_PROXY"]),
            https: setting(["https_proxy", "HTTPS_PROXY"]),
            bypass: bypass.split([',', ' ']).filter(|entry| !entry.is_empty()).map(String::from).collect(),
        }
    }

    /// `plain` is for HTTP without TLS. All else is tunnelled as HTTPS is.
    pub(crate) fn choose(&self, to: &Destination, plain: bool) -> Result<Option<&Proxy>, DialError> {
        let setting = if plain { &self.http } else { &self.https };
        let setting = setting.as_ref().filter(|_| !self.bypass.iter().any(|entry| bypasses(entry, to)));
        setting.map(|proxy| proxy.as_ref().map_err(|name| DialError::ProxySetting(name))).transpose()
    }
}

fn bypasses(entry: &str, to: &Destination) -> bool {
    if let Ok(network) = entry.parse::<IpNet>() {
        return to.host.address().is_some_and(|address| network.contains(&address));
    }
    let name = entry.trim_start_matches("*.").trim_start_matches('.');
    let own = Host::parse(name).map(|host| Destination { host, port: to.port });
    let covers = |own: Destination| {
        let rest = to.host.as_str().strip_suffix(own.host.as_str());
        own.port == to.port && rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    entry == "*" || own.or_else(|| Destination::parse(name, None)).is_some_and(covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_what_other_clients_take_it_to() {
        for (entry, place, covered) in [
            ("*", "a.test:443", true),
            ("corp.test", "corp.test:443", true),
            ("CORP.test", "git.corp.test:22", true),
            (".corp.test", "git.corp.test:443", true),
            ("*.corp.test", "git.corp.test:443", true),
            ("corp.test:8443", "corp.test:8443", true),
            ("10.0.0.0/8", "10.1.2.3:80", true),
            ("::1", "[::1]:80", true),
            ("corp.test:8443", "corp.test:443", false),
            ("corp.test", "notcorp.test:443", false),
            ("10.0.0.0/8", "11.1.2.3:80", false),
        ] {
            assert_eq!(
                bypasses(entry, &Destination::parse(place, None).unwrap()),
                covered,
                "{entry} {place}"
            );
        }
    }
}
