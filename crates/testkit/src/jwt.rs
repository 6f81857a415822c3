use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};
use time::OffsetDateTime;

const DAY_SECS: i64 = 24 * 60 * 60;

/// Signs ES256 tokens. Claims get `iss` and `exp` unless they have their own.
pub struct JwtIssuer {
    issuer: String,
    key_id: String,
    key: EcdsaKeyPair,
}

impl JwtIssuer {
    /// Each value has a new key, so a second one of the same name stands for a key rotation.
    pub fn new(issuer: &str) -> Self {
        Self { issuer: issuer.to_owned(), key_id: format!("{:08x}", rand::random::<u32>()), key: new_key() }
    }

    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    pub fn jwks(&self) -> String {
        // An uncompressed point: one tag byte, then both coordinates.
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        let key = json!({
            "kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig",
            "kid": self.key_id, "x": encode(x), "y": encode(y),
        });
        json!({ "keys": [key] }).to_string()
    }

    pub fn token(&self, claims: &Value) -> String {
        self.sign(claims, &self.key)
    }

    pub fn expired_token(&self, claims: &Value) -> String {
        let mut claims = claims.clone();
        claims["exp"] = json!(now() - DAY_SECS);
        self.token(&claims)
    }

    /// Names this issuer's key, but is signed with another.
    pub fn badly_signed_token(&self, claims: &Value) -> String {
        self.sign(claims, &new_key())
    }

    fn sign(&self, claims: &Value, key: &EcdsaKeyPair) -> String {
        let mut payload = claims.as_object().expect("claims are a JSON object").clone();
        payload.entry("iss").or_insert(json!(self.issuer));
        payload.entry("exp").or_insert(json!(now() + DAY_SECS));
        let header = json!({ "alg": "ES256", "typ": "JWT", "kid": self.key_id });
        signed(&encode(header.to_string()), &Value::Object(payload), key)
    }
}

/// Moves an ES256 token two days into the past, and signs it again with its issuer's PEM key.
pub(crate) fn expire(token: &str, key: &str) -> String {
    let parts: Vec<_> = token.trim().split('.').collect();
    let mut claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(parts[1]).expect("a JWT")).expect("a JWT");
    for time in ["iat", "nbf", "exp"] {
        claims[time] = json!(claims[time].as_i64().expect("a time") - 2 * DAY_SECS);
    }
    let key = rcgen::KeyPair::from_pem(key).expect("a PEM key").serialize_der();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key, &SystemRandom::new());
    signed(parts[0], &claims, &key.expect("a P-256 key"))
}

fn signed(encoded_header: &str, claims: &Value, key: &EcdsaKeyPair) -> String {
    let signed = format!("{encoded_header}.{}", encode(claims.to_string()));
    let signature = key.sign(&SystemRandom::new(), signed.as_bytes()).expect("a signature");
    format!("{signed}.{}", encode(signature))
}

fn new_key() -> EcdsaKeyPair {
    let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
    let document = EcdsaKeyPair::generate_pkcs8(algorithm, &random).expect("a P-256 key");
    EcdsaKeyPair::from_pkcs8(algorithm, document.as_ref(), &random).expect("ring reads its own key")
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}
