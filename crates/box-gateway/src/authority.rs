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
use rustls::pki_types::PrivatePkcs8KeyDer;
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
    certificate: String,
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

impl Authority {
    pub fn new() -> Result<Self, rcgen::Error> {
        let mut parameters = parameters(&format!("box gateway {}", random_hex(4)), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = parameters.self_signed(&key)?.pem();
        Ok(Self { issuer: Issuer::new(parameters, key), certificate, issued: Mutex::default() })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A TLS server that answers as `host`.
    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>, IssueError> {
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
        let mut server = ServerConfig::builder_with_provider(crate::cryptography())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        server.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        if issued.len() == MAX_CACHED {
            issued.clear();
        }
        Ok(issued.entry(host.clone()).or_insert(Arc::new(server)).clone())
    }
}
