//! Connections whose bytes are passed on unread: other protocols, and passthrough hosts.
//!
//! No rule on `http:request` may be avoided this way. A passthrough host speaks HTTP unseen, so
//! no rule may need to see it. Any other tunnel is cut if either end turns out to speak HTTP.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use box_core::host::is_web_port;
use box_core::{Denial, Ongoing, Reason, Request, Standing};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use crate::PIECE;
use crate::client::sniff::{RequestFinder, is_web_server};
use crate::client::{Admission, Client};
use crate::refusal::Refusal;
use crate::stream::Stream;
use crate::upstream::{Dialled, Leave, Wanted};

pub(crate) struct Tunnel {
    server: Dialled,
    ongoing: Vec<Ongoing>,
    /// What to record if it turns out to carry HTTP. A passthrough host is meant to.
    disguise: Option<(box_core::Actor, Request)>,
}

/// Why a tunnel was cut.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Cut {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("it carries HTTP")]
    Disguised,
}

fn refused(admission: &Admission, id: &'static str, why: String) -> Request {
    Request::connect(&admission.to.host, admission.to.port, &[])
        .with_standing(Standing::Refused(Reason::new(id, why)))
}

impl Tunnel {
    /// The request that must be permitted, and stay so, for the tunnel to be open.
    fn condition(client: &Client, admission: &Admission, passthrough: bool) -> Request {
        let (actor, to) = (&client.gateway.actor, &admission.to);
        let kind = if passthrough { "A passthrough host" } else { "A protocol other than HTTP" };
        let mut unseen = Request::unseen_http(&to.host, to.port).with_answers(admission.answers.as_ref());
        let place = to.host.with_port(to.port);
        if !client.name_agrees {
            let why = "request authority rejected: the name looked up and the TLS server name must agree.";
            return refused(admission, "authority", why.into());
        } else if !admission.names_host && !admission.names_port {
            let why = format!(
                "{kind} needs a permit that names the host or the port. To allow it, add \"{place}\" to \
                 `[network] allow` in box.toml."
            );
            return refused(admission, "tunnel", why);
        }
        // A permit for a web port is there for the requests that other rules then decide.
        let web = !passthrough && is_web_port(to.port);
        if let Some(rule) = actor.inspector(&mut unseen).filter(|_| passthrough || web) {
            let why = format!(
                "{kind} would keep requests from the rule `{rule}`, which has to see them. To allow it, \
                 make that rule leave out \"{}\".",
                to.host
            );
            return refused(admission, "tunnel", why);
        }
        let limited = web || (passthrough && actor.permits_some(&mut unseen));
        unseen.with_standing(if limited {
            actor.network().standing(&to.host, to.port)
        } else {
            Standing::Granted("tunnel")
        })
    }

    /// Leaves no record.
    pub fn may_open(client: &Client, admission: &Admission) -> bool {
        client.gateway.actor.would_permit(Self::condition(client, admission, false))
    }

    pub fn authorise(client: &Client, admission: &Admission, passthrough: bool) -> Result<Ongoing, Denial> {
        let (actor, mut condition) = (&client.gateway.actor, Self::condition(client, admission, passthrough));
        let ongoing =
            Ongoing::watch(actor, &mut condition).opaque(passthrough || is_web_port(admission.to.port));
        actor.verify(condition).map(|()| ongoing)
    }

    /// `protocol` is what the client has agreed to in its TLS handshake.
    pub async fn open(client: &Client, passthrough: bool, protocol: Option<&[u8]>) -> Result<Self, Refusal> {
        let admission = client
            .admit(&client.to)
            .and_then(|own| own.check().map(|()| own))
            .map_err(Refusal::Connection)?;
        let condition = Self::authorise(client, &admission, passthrough).map_err(Refusal::Connection)?;
        let wanted = if client.encrypted { Wanted::Tls(protocol.map(<[u8]>::to_vec)) } else { Wanted::Bytes };
        let leave = Leave { named: admission.names_host, answers: admission.answers.clone() };
        let server = client.gateway.dial(&admission.to, &wanted, &leave).await?;
        let why =
            "The connection began as another protocol and then carried HTTP, which no rule would have seen.";
        Ok(Self {
            ongoing: vec![admission.ongoing(), condition, server.ongoing.clone()],
            disguise: (!passthrough)
                .then(|| (client.gateway.actor.clone(), refused(&admission, "tunnel", why.into()))),
            server,
        })
    }

    /// Waits until the server has spoken, or gone.
    pub async fn greeted(&mut self) {
        let _ = self.server.stream.look_further().await;
    }

    pub async fn relay(self, mut client: Stream) -> io::Result<()> {
        let Self { mut server, mut ongoing, disguise } = self;
        let suspect = AtomicBool::new(disguise.is_some());
        let ((from_client, to_client), (mut from_server, to_server)) =
            (split(&mut client), split(&mut server.stream));
        let mut finder = RequestFinder::default();
        let outbound = pump(from_client, to_server, |bytes| {
            ongoing.iter_mut().try_for_each(Ongoing::check)?;
            if suspect.load(Relaxed) && finder.finds(bytes) { Err(Cut::Disguised) } else { Ok(()) }
        });
        let inbound = async {
            let mut first = Vec::with_capacity(64);
            while suspect.load(Relaxed) && from_server.read_buf(&mut first).await? > 0 {
                match is_web_server(&first) {
                    Some(true) => return Err(Cut::Disguised),
                    Some(false) => suspect.store(false, Relaxed),
                    None => {}
                }
            }
            pump(AsyncReadExt::chain(&first[..], from_server), to_client, |_| Ok(())).await
        };
        let Err(cut) = tokio::try_join!(outbound, inbound) else { return Ok(()) };
        server.stream.abort();
        match (cut, disguise) {
            (Cut::Disguised, Some((actor, refusal))) => match actor.verify(refusal) {
                Err(denial) => Refusal::Connection(denial).say(client).await,
                Ok(()) => Ok(()),
            },
            (cut, _) => {
                client.abort();
                Err(io::Error::other(cut))
            }
        }
    }
}

/// Copies one direction to its end. `check` sees each piece before it is passed on.
pub(crate) async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut check: impl FnMut(&[u8]) -> Result<(), Cut>,
) -> Result<(), Cut> {
    let mut piece = Vec::with_capacity(PIECE);
    while from.read_buf(&mut piece).await? > 0 {
        check(&piece)?;
        to.write_all(&piece).await?;
        to.flush().await?;
        piece.clear();
    }
    // It fails if the other side has closed already, whose last bytes may still be on their way.
    let _ = to.shutdown().await;
    Ok(())
}
