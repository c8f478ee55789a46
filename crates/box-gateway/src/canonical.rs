//! One reading of a request's host and path, used for the decision, the credential and the wire.

use box_core::{HttpRequest, url};
use hyper::header::{
    CONNECTION, EXPECT, HOST, HeaderName, HeaderValue, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Version};

use crate::client::Client;
use crate::directory::Destination;
use crate::refusal::Refusal;

/// Many frameworks take the method from one of these.
const METHOD_HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// Where a request is to go.
pub(crate) struct Target {
    pub to: Destination,
    pub encrypted: bool,
    /// Whether every name that the client has given is that destination's.
    pub agrees: bool,
}

impl Target {
    pub fn of(head: &Parts, client: &Client) -> Result<Self, Refusal> {
        let (mut to, mut encrypted) = (client.to.clone(), client.encrypted);
        // Only a request to a proxy has a whole URL, and the proxy's own name then means nothing.
        if let Some(authority) =
            head.uri.authority().filter(|_| client.may_proxy && head.version != Version::HTTP_2)
        {
            encrypted = match head.uri.scheme_str() {
                Some("http" | "ws") => false,
                Some("https" | "wss") => true,
                _ => return Err(Refusal::Malformed("its URL is not http or https")),
            };
            to = Destination::parse(authority.as_str(), Some(if encrypted { 443 } else { 80 }))
                .ok_or(Refusal::Malformed("its URL has no valid host"))?;
        }
        let names = |text: &str| Destination::parse(text, Some(to.port)).as_ref() == Some(&to);
        let mut hosts = head.headers.get_all(HOST).iter();
        let host = match (hosts.next(), hosts.next()) {
            (_, Some(_)) => return Err(Refusal::Malformed("it has more than one `Host`")),
            (None, _) if head.version == Version::HTTP_11 => {
                return Err(Refusal::Malformed("it has no `Host`"));
            }
            (host, None) => host,
        };
        let agrees = client.name_agrees
            && host.is_none_or(|host| host.to_str().is_ok_and(names))
            && head.uri.authority().is_none_or(|authority| names(authority.as_str()));
        Ok(Self { to, encrypted, agrees })
    }
}

/// The other ways in which servers commonly read a request. No rule may be avoided by one of them.
pub(crate) struct Aliases {
    methods: Vec<String>,
    paths: Vec<String>,
}

impl Aliases {
    pub fn overrides_method(&self) -> bool {
        !self.methods.is_empty()
    }

    pub fn of<'a>(&'a self, request: HttpRequest<'a>) -> impl Iterator<Item = HttpRequest<'a>> {
        let each =
            |own: &'a str, others: &'a [String]| [own].into_iter().chain(others.iter().map(String::as_str));
        let with = move |method| {
            each(request.path, &self.paths).map(move |path| HttpRequest { method, path, ..request })
        };
        each(request.method, &self.methods).flat_map(with).skip(1)
    }
}

/// Leaves the head with a canonical path as its target, a canonical `Host`, and nothing about this connection.
pub(crate) fn rewrite(head: &mut Parts, to: &Destination) -> Result<Aliases, Refusal> {
    // Some servers read `post` as POST, which a rule on POST would miss.
    if head.method.as_str().bytes().any(|byte| byte.is_ascii_lowercase()) {
        return Err(Refusal::Malformed("its method is not in upper case"));
    } else if head
        .headers
        .get_all(TRANSFER_ENCODING)
        .iter()
        .enumerate()
        .any(|(index, coding)| index > 0 || !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        return Err(Refusal::Malformed("it has a transfer coding other than chunked"));
    }
    let written = head.headers.get(HOST).and_then(|host| host.to_str().ok());
    let written = written.or(head.uri.authority().map(|authority| authority.as_str()));
    // A signature that the client has made covers the port only if it wrote one.
    let ported =
        written.map_or(!matches!(to.port, 80 | 443), |text| Destination::parse(text, None).is_some());
    let host = if ported { to.host.with_port(to.port) } else { to.host.in_url() };
    if head.headers.get(HOST).is_none_or(|own| *own != host) {
        let host = HeaderValue::try_from(host).expect("a canonical host is a header value");
        // It goes first, where servers and their filters expect it.
        let mut headers = HeaderMap::from_iter([(HOST, host)]);
        head.headers.remove(HOST);
        headers.extend(std::mem::take(&mut head.headers));
        head.headers = headers;
    }

    let path = url::canonical(head.uri.path()).map_err(Refusal::Malformed)?;
    let mut aliases = Aliases { methods: Vec::new(), paths: url::aliases(&path) };
    if path != head.uri.path() || head.uri.authority().is_some() {
        let target = head.uri.query().map_or_else(|| path.clone(), |query| format!("{path}?{query}"));
        head.uri = target.try_into().map_err(|_| Refusal::Malformed("its target is not valid"))?;
    }

    let takes_trailers = head.headers.get(TE).is_some_and(|codings| codings == "trailers");
    remove_hop_by_hop(&mut head.headers);
    head.headers.extend(takes_trailers.then_some((TE, HeaderValue::from_static("trailers"))));
    for (_, method) in head.headers.iter().filter(|(name, _)| METHOD_HEADERS.contains(&name.as_str())) {
        aliases.methods.push(String::from_utf8_lossy(method.as_bytes()).to_ascii_uppercase());
    }
    Ok(aliases)
}

pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let always = |name: &&HeaderName| {
        matches!(**name, CONNECTION | EXPECT | PROXY_AUTHORIZATION | TE | TRANSFER_ENCODING | UPGRADE)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let listed =
        headers.get_all(CONNECTION).iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let listed =
        listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).filter(|name| name != HOST);
    for name in listed.chain(headers.keys().filter(always).cloned()).collect::<Vec<_>>() {
        headers.remove(name);
    }
}
