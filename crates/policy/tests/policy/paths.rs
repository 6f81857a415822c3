use rbacd_policy::{Decision, PathNormalization, normalize_path};

use crate::support::{Mesh, get, rule};

#[test]
fn plain_forms_and_templates() {
    for (value, matching, others) in [
        ("/a", &["/a", "/a?b=1", "/x/../a", "/%61"][..], &["/a/", "/A", "//a", "/a;x"][..]),
        ("/a*", &["/a", "/ab/c"], &["/b/a"]),
        ("*.css", &["/a/b.css", "/b.css?v=2"], &["/b.css/"]),
        ("/a/*/c", &["/a/*/c"], &["/a/b/c"]),
        ("/a/{*}", &["/a/b", "/a/b;c=1"], &["/a/", "/a/b/", "/a/b/c", "/a/[b"]),
        ("/a/{**}", &["/a/", "/a/b/c"], &["/a", "/ab"]),
        ("/a/{**}/z", &["/a//z", "/a/b/c/z"], &["/a/z", "/a/b/z/"]),
        ("/{*}/b/{**}", &["/a/b/", "/a/b/c?d"], &["/b/c", "//b/c"]),
    ] {
        let mesh = Mesh::of(&[rule("ALLOW", &format!("{{to: [{{operation: {{paths: ['{value}']}}}}]}}"))]);
        for path in matching.iter().chain(others) {
            assert_eq!(mesh.decide(&get(path)) == Decision::Allow, matching.contains(path), "{value} on {path}");
        }
    }
}

#[test]
fn each_mode_normalises_as_envoy_does() {
    use PathNormalization::{Base, DecodeAndMergeSlashes, MergeSlashes, None};
    for (sent, seen) in [
        ("/p/%2E%2e/q", ["/p/%2E%2e/q", "/q", "/q", "/q"]),
        ("/p\\q", ["/p\\q", "/p/q", "/p/q", "/p/q"]),
        ("///?q", ["///?q", "///?q", "//?q", "//?q"]),
        ("//p///q", ["//p///q", "//p///q", "/p/q", "/p/q"]),
        ("/p%2Fq%5cr", ["/p%2Fq%5cr", "/p%2Fq%5cr", "/p%2Fq%5cr", "/p/q/r"]),
        ("/p//../q", ["/p//../q", "/p/q", "/p/q", "/p/q"]),
        ("/../../p/.", ["/../../p/.", "/p/", "/p/", "/p/"]),
        ("/p/..;x/q", ["/p/..;x/q", "/q", "/q", "/q"]),
        ("/%2570", ["/%2570"; 4]),
        ("/p?a=//../b#c", ["/p?a=//../b"; 4]),
    ] {
        let got = [None, Base, MergeSlashes, DecodeAndMergeSlashes].map(|mode| normalize_path(sent, mode).unwrap());
        assert_eq!(got, seen, "{sent}");
    }
}

#[test]
fn a_malformed_path_is_a_bad_request() {
    for path in ["", "p", "/p%00", "/p q", "/é", "/p\n"] {
        assert_eq!(Mesh::of(&[]).decide(&get(path)), Decision::BadRequest, "{path:?}");
    }
}
