//! The roots that upstream servers are verified against, loaded at first use.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use box_core::config::Caller;
use box_core::host::Host;
use box_core::paths::SYSTEM_BUNDLES;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use rustls_native_certs::load_certs_from_paths;
use tokio_rustls::TlsConnector;

use super::dial::{PATIENCE, within};
use crate::stream::Stream;

/// It is read from the caller's variables, since the supervisor's own environment is another client's.
pub(crate) struct Trust {
    bundle: Option<PathBuf>,
    extra: Option<PathBuf>,
    directories: Vec<PathBuf>,
    connector: OnceLock<TlsConnector>,
}

impl Trust {
    pub fn new(caller: &Caller) -> Self {
        let directories = caller.var("SSL_CERT_DIR").into_iter().flat_map(std::env::split_paths);
        let file = |variable| caller.var(variable).map(|file| caller.cwd.join(file));
        Self {
            bundle: file("SSL_CERT_FILE"),
            extra: file("NODE_EXTRA_CA_CERTS"),
            directories: directories
                .filter(|directory| !directory.as_os_str().is_empty())
                .map(|directory| caller.cwd.join(directory))
                .collect(),
            connector: OnceLock::new(),
        }
    }

    pub fn roots(&self) -> Vec<CertificateDer<'static>> {
        let system = || SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|bundle| bundle.exists());
        let files = [self.bundle.clone().or_else(system), self.extra.clone()];
        let files = files.iter().flatten().map(|file| load_certs_from_paths(Some(file), None));
        let directories =
            self.directories.iter().map(|directory| load_certs_from_paths(None, Some(directory)));
        let mut roots = Vec::new();
        for loaded in files.chain(directories) {
            loaded.errors.iter().for_each(|error| tracing::warn!("trust store: {error}"));
            roots.extend(loaded.certs);
        }
        roots.sort_by(|a, b| a[..].cmp(b));
        roots.dedup();
        roots
    }

    pub async fn secure(&self, stream: Stream, host: &Host, protocols: Vec<Vec<u8>>) -> io::Result<Stream> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        within(PATIENCE, self.connector().with_alpn(protocols).connect(name, stream)).await.map(Stream::tls)
    }

    fn connector(&self) -> &TlsConnector {
        self.connector.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.roots());
            let client =
                ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                    .with_safe_default_protocol_versions()
                    .expect("the default provider supports the default versions");
            Arc::new(client.with_root_certificates(roots).with_no_client_auth()).into()
        })
    }
}
