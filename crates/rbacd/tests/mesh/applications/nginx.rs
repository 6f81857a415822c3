//! nginx, as a server and as a proxy.

use rbacd_testkit::Tool;

use super::shop::{Shop, program};

impl Shop {
    /// Gives a Pod's nginx the contents of its `http` block, and returns the script that starts it.
    pub fn nginx(&self, pod: &str, http: &str) -> String {
        let folders = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"].map(|it| format!("{it}_temp_path {it};"));
        let config = format!(
            "daemon off; user root root; pid pid; error_log stderr notice; events {{}}
             http {{ access_log off; {} {http} }}",
            folders.concat()
        );
        self.files.write(&format!("{pod}/nginx.conf"), config);
        format!("exec {} -e stderr -p . -c nginx.conf", program(Tool::Nginx))
    }
}
