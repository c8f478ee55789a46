//! The certificates that a sandbox trusts, in the forms that its runtimes read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

pub struct Anchors {
    pub pem: String,
    /// A Java key store.
    pub jks: Vec<u8>,
}

impl Anchors {
    pub(crate) fn new(certificates: &[CertificateDer]) -> Self {
        let mut pem = String::new();
        for certificate in certificates {
            pem += "-----BEGIN CERTIFICATE-----\n";
            certificate.chunks(48).for_each(|line| pem += &(STANDARD.encode(line) + "\n"));
            pem += "-----END CERTIFICATE-----\n";
        }
        Self { pem, jks: key_store(certificates) }
    }
}

fn key_store(certificates: &[CertificateDer]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (created, length) = (0u64.to_be_bytes(), (certificate.len() as u32).to_be_bytes());
        let alias = text(&format!("box-{index}"));
        store.extend(
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &created, &text("X.509"), &length, certificate]
                .concat(),
        );
    }
    // The format's checksum, under the password that every Java trust store has.
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, &b"Mighty Aphrodite"[..], &store].concat());
    [&store, checksum.as_ref()].concat()
}
