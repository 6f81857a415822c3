//! A ClientHello that a test can cut and pad as it likes.

/// The handshake message, without a record around it. `padding` is the length of its padding extension.
pub fn client_hello(server_name: &str, padding: usize) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let names = sized(&[&[0], &sized(server_name.as_bytes())[..]].concat());
    let extensions = [&[0, 0], &sized(&names)[..], &[0, 21], &sized(&vec![0; padding])].concat();
    let (version, random, no_session, one_cipher, no_compression) = ([3, 3], [7; 32], [0], [0, 2, 0xc0, 0x2f], [1, 0]);
    let body = [&version[..], &random, &no_session, &one_cipher, &no_compression, &sized(&extensions)].concat();
    [&[1, 0], &sized(&body)[..]].concat()
}
