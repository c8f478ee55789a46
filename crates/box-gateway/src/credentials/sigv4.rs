//! AWS Signature Version 4, in place of the signature that a client made with placeholders.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::aws::Identity;
use super::secret::SecretError;

const MAX_TARGET: usize = 16 << 10;
const PAYLOAD: &str = "x-amz-content-sha256";
/// The parts of a signature, as headers or as parameters of a query.
const SIGNATURE: [&str; 7] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-security-token",
    "x-amz-signature",
    "x-amz-signedheaders",
];

pub(super) struct Scope {
    region: String,
    service: String,
}

/// `KEY/DATE/REGION/SERVICE/aws4_request`, if the query is signed.
pub(super) fn presigned_with(query: &str) -> Option<String> {
    let value = query.split('&').find_map(|pair| pair.strip_prefix("X-Amz-Credential="))?;
    Some(percent_decode_str(value).decode_utf8_lossy().into_owned())
}

impl Scope {
    /// The client's own signature knows it for any endpoint. Without one, AWS's host names tell.
    pub fn of(head: &Parts, host: &str) -> Result<Self, SecretError> {
        let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let claimed =
            header.and_then(|text| text.strip_prefix("AWS4-HMAC-SHA256 ")?.split_once("Credential="));
        let claimed =
            claimed.map(|(_, scope)| scope.to_owned()).or_else(|| presigned_with(head.uri.query()?));
        let is_name =
            |name: &&str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        let claimed = claimed.and_then(|scope| {
            let mut names = scope.split('/').skip(2).take_while(is_name).map(String::from);
            Some(Self { region: names.next()?, service: names.next()? })
        });
        claimed
            .or_else(|| Self::of_host(host))
            .ok_or(SecretError::Unsignable("its service and region are unknown"))
    }

    fn of_host(host: &str) -> Option<Self> {
        let domains = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"];
        let labels = domains.iter().find_map(|domain| host.strip_suffix(domain))?.rsplit('.');
        let is_region =
            |label: &&str| label.matches('-').count() >= 2 && label.ends_with(|c: char| c.is_ascii_digit());
        let labels: Vec<_> = labels.filter(|label| *label != "dualstack").take(2).collect();
        let service = labels.iter().find(|label| !is_region(label))?.trim_end_matches("-fips");
        Some(Self {
            region: labels.iter().copied().find(is_region).unwrap_or("us-east-1").into(),
            service: if service.starts_with("bedrock") { "bedrock" } else { service }.into(),
        })
    }

    fn is_s3(&self) -> bool {
        self.service.starts_with("s3")
    }

    /// What stands for the body in the signature. `None` if it has to be hashed.
    pub fn payload(&self, head: &Parts) -> Result<Option<String>, SecretError> {
        match head.headers.get(PAYLOAD).and_then(|value| value.to_str().ok()) {
            Some(chunked) if chunked.starts_with("STREAMING-AWS4") => Err(SecretError::Unsignable(
                "each chunk is signed with the placeholder. Turn payload signing off",
            )),
            // The server holds the body to it, so it can stream.
            Some(claimed) => Ok(Some(claimed.into())),
            None => Ok(self.is_s3().then(|| "UNSIGNED-PAYLOAD".into())),
        }
    }

    pub fn sign(
        &self,
        head: &mut Parts,
        payload: &str,
        key: &[u8],
        identity: &Identity,
        time: SystemTime,
    ) -> Option<()> {
        // The signer escapes the target again, and panics if that no longer fits a URI.
        if head.uri.path_and_query()?.as_str().len() > MAX_TARGET {
            return None;
        }
        let mut settings = SigningSettings::default();
        if head.headers.remove(PAYLOAD).is_some() || self.is_s3() {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        if self.is_s3() {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        for name in SIGNATURE.into_iter().chain([AUTHORIZATION.as_str()]) {
            head.headers.remove(name);
        }
        let is_kept = |pair: &&str| {
            !SIGNATURE
                .iter()
                .any(|name| pair.split('=').next().is_some_and(|own| own.eq_ignore_ascii_case(name)))
        };
        if let Some(query) = head.uri.query().filter(|query| !query.split('&').all(|pair| is_kept(&pair))) {
            head.uri = super::with_query(&head.uri, query.split('&').filter(is_kept))?;
        }

        let key = std::str::from_utf8(key).ok()?;
        let identity = Credentials::new(&identity.key_id, key, identity.token.clone(), None, "box").into();
        let parameters =
            SigningParams::builder().identity(&identity).region(&self.region).name(&self.service);
        let parameters = parameters.time(time).settings(settings).build().ok()?.into();
        // The others can change on the way, as between HTTP's versions.
        let signed = |name: &HeaderName| {
            name == HOST
                || name.as_str().starts_with("x-amz")
                || ["content-type", "content-md5"].contains(&name.as_str())
        };
        let headers = head.headers.iter().filter(|(name, _)| signed(name));
        let headers: Option<Vec<_>> = headers
            .map(|(name, value)| Some((name.as_str(), std::str::from_utf8(value.as_bytes()).ok()?)))
            .collect();
        let body = SignableBody::Precomputed(payload.into());
        let request =
            SignableRequest::new(head.method.as_str(), head.uri.to_string(), headers?.into_iter(), body)
                .ok()?;
        for header in sign(request, &parameters).ok()?.into_parts().0.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value()).ok()?;
            value.set_sensitive(header.sensitive());
            head.headers.insert(header.name(), value);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keys, requests and signatures from AWS's Signature Version 4 test suite and its S3 examples.
    #[test]
    fn signatures_match_those_that_aws_publishes() {
        const EMPTY: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
        const TOKEN: &str = "6e86291e8372ff2a2260956d9b8aae1d763fbf315fa00fa31553b73ebf194267";
        let suite =
            ("example.amazonaws.com", "service", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", 1_440_938_160);
        let s3 = (
            "examplebucket.s3.amazonaws.com",
            "s3",
            "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
            1_369_353_600,
        );
        for ((host, service, key, time), target, token, signature) in [
            (suite, "/", None, "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"),
            (
                suite,
                "/?Param2=value2&Param1=value1",
                None,
                "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
            ),
            (suite, "/", Some(TOKEN), "07ec1639c89043aa0e3e2de82b96708f198cceab042d4a97044c66dd9f74e7f8"),
            (s3, "/?lifecycle", None, "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"),
            (
                s3,
                "/?max-keys=2&prefix=J",
                None,
                "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7",
            ),
        ] {
            let dummy =
                format!("AWS4-HMAC-SHA256 Credential=X/1/us-east-1/{service}/aws4_request, Signature=0");
            let request = hyper::Request::get(target).header(HOST, host).header(AUTHORIZATION, dummy);
            let mut head = request.header("x-amz-date", "0").body(()).unwrap().into_parts().0;
            let identity =
                Identity { key_id: "AKIDEXAMPLE".into(), token: token.map(Into::into), region: None };
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(time);
            Scope::of(&head, host).unwrap().sign(&mut head, EMPTY, key.as_bytes(), &identity, time).unwrap();
            let authorization = head.headers[AUTHORIZATION].to_str().unwrap();
            assert!(authorization.ends_with(signature), "{target}: {authorization}");
        }
    }

    #[test]
    fn a_host_name_gives_the_service_and_region() {
        for (host, expected) in [
            ("bedrock-runtime.us-west-2.amazonaws.com", "bedrock us-west-2"),
            ("my.bucket.s3.dualstack.eu-central-1.amazonaws.com", "s3 eu-central-1"),
            ("bucket.s3.amazonaws.com", "s3 us-east-1"),
            ("iam.amazonaws.com", "iam us-east-1"),
            ("search-x.us-gov-west-1.es.amazonaws.com", "es us-gov-west-1"),
            ("lambda.ap-south-1.api.aws", "lambda ap-south-1"),
        ] {
            let Scope { service, region } = Scope::of_host(host).unwrap();
            assert_eq!(format!("{service} {region}"), expected);
        }
    }
}
