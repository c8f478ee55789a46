//! The certificate authority that a sandbox trusts, made afresh for it.

use std::collections::HashMap;
use std::sync::Arc;

use box_core::host::Host;
use box_core::text::random_hex;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::ServerConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use time::{Duration, OffsetDateTime};

const MAX_CACHED: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum IssueError {
    #[error(transparent)]
    Certificate(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    issued: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

fn parameters(name: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    parameters.not_after = parameters.not_before + Duration::days(365);
    // Strict X.509 verification, the default of Python 3.13, requires key identifiers and usages.
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

/// This side of the gateway never leaves the machine, so it prefers what costs least.
fn cheapest() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    let fastest = [aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    provider.cipher_suites.sort_by_key(|suite| !fastest.contains(suite));
    provider
}

impl Authority {
    pub fn new() -> Result<Self, rcgen::Error> {
        let mut parameters = parameters(&format!("box gateway {}", random_hex(4)), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = parameters.self_signed(&key)?.into();
        Ok(Self { issuer: Issuer::new(parameters, key), certificate, issued: Mutex::default() })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// A TLS server that answers as `host`, to a client that offers these application protocols.
    pub fn server_for(
        &self,
        host: &Host,
        offered: Option<Vec<Vec<u8>>>,
    ) -> Result<Arc<ServerConfig>, IssueError> {
        let server = self.web_server(host)?;
        Ok(match offered.filter(|offered| !offered.iter().any(|own| server.alpn_protocols.contains(own))) {
            Some(others) => {
                let mut server = ServerConfig::clone(&server);
                server.alpn_protocols = others;
                server.into()
            }
            None => server,
        })
    }

    fn web_server(&self, host: &Host) -> Result<Arc<ServerConfig>, IssueError> {
        let mut issued = self.issued.lock();
        if let Some(server) = issued.get(host) {
            return Ok(server.clone());
        }
        let mut parameters = parameters("intercepted by box", vec![host.to_string()])?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = parameters.signed_by(&key, &self.issuer)?;
        let mut server = ServerConfig::builder_with_provider(cheapest().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        server.ignore_client_order = true;
        server.send_tls13_tickets = 1;
        if issued.len() == MAX_CACHED {
            issued.clear();
        }
        Ok(issued.entry(host.clone()).or_insert(Arc::new(server)).clone())
    }
}
