//! A page that the agent wants opened in the user's browser, as for a login.

use box_core::host::after_loopback;
use box_core::network::Network;
use box_core::{HttpRequest, Reason, Request, Standing};
use hyper::Uri;

use crate::directory::Destination;

pub struct Page {
    to: Destination,
    path: String,
    query: String,
}

impl Page {
    /// Only an HTTPS address with no login in it is one.
    pub fn parse(url: &str) -> Option<Self> {
        let url =
            url.parse::<Uri>().ok().filter(|own| own.scheme_str() == Some("https") && url.is_ascii())?;
        let to = Destination::parse(
            url.authority().filter(|own| !own.as_str().contains('@'))?.as_str(),
            Some(443),
        )?;
        Some(Self {
            to,
            path: box_core::url::canonical(url.path()).ok()?,
            query: url.query().unwrap_or_default().into(),
        })
    }

    /// Exactly what is decided.
    pub fn url(&self) -> String {
        let Self { to, path, query } = self;
        let origin = to.host.https_origin(to.port);
        format!("{origin}{path}{}{query}", if query.is_empty() { "" } else { "?" })
    }

    /// The browser has the user's cookies, so it is always a question, and any forbid on the request stops it.
    pub fn request(&self, network: &Network) -> Request {
        let Self { to: Destination { host, port }, path, query } = self;
        let standing = match network.standing(host, *port) {
            refused @ Standing::Refused(_) => refused,
            _ => Standing::Granted("browser"),
        };
        Request::http(&HttpRequest {
            host,
            port: *port,
            method: "GET",
            path,
            query,
            body_bytes: 0,
            intercepted: true,
        })
        .with_standing(standing)
        .with_question(Reason::new("browser", "The agent wants this page opened in your browser."))
    }

    /// The port on which the agent waits for the browser to come back.
    pub fn callback_port(&self) -> Option<u16> {
        let (_, back) =
            form_urlencoded::parse(self.query.as_bytes()).find(|(name, _)| name == "redirect_uri")?;
        let back = back.parse::<Uri>().ok()?;
        back.port_u16().filter(|_| back.host().and_then(after_loopback).is_some())
    }
}
