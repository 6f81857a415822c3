//! Servers with protocols of their own, called by their own clients.

use rbacd_testkit::{Tool, isolated};
use serde_json::json;

use super::shop::{PORT, Shop, afresh, program};

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn postgresql() {
    isolated(async |node| {
        let shop = Shop::open(node, "tcp-postgres").await;
        // It refuses to run as root, and no other user may be able to read the programs.
        let as_nobody = |tool| format!("unshare --map-user=65534 --map-group=65534 {}", program(tool));
        let (initdb, postgres, psql) = (as_nobody(Tool::Initdb), as_nobody(Tool::Postgres), program(Tool::Psql));
        let psql = |host: &str| format!("{psql} --no-psqlrc -At -h {host} -p {PORT} -U shop postgres");
        let server = |name: &str| {
            let script = format!(
                "{initdb} --no-sync --no-locale --auth=trust -U shop data && echo 'host all all all trust' >>data/pg_hba.conf &&
                 exec {postgres} -D data -F -h 0.0.0.0 -p {PORT} -k '' -c cluster_name={name}"
            );
            let mut pod = shop.server(name, &script);
            // Its port opens before it takes queries.
            let probe = json!({ "exec": { "command": ["sh", "-c", psql("127.0.0.1")] } });
            pod["spec"]["containers"][0]["readinessProbe"] = probe;
            pod
        };
        let client = psql(&shop.service_ip);
        shop.replace(server, &afresh(&client), &format!("exec {client}"), "show cluster_name;").await;
    });
}

/// The server speaks first, and the two then start TLS of their own.
#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn mysql() {
    isolated(async |node| {
        let shop = Shop::open(node, "mysql").await;
        let mysqld =
            format!("{} --no-defaults --user=root --datadir=\"$PWD/data\" --skip-log-bin", program(Tool::Mysqld));
        let server = |name: &str| {
            let script = format!(
                "echo 'create user shop;' >users.sql && {mysqld} --initialize-insecure --init-file=\"$PWD/users.sql\" &&
                 exec {mysqld} --port={PORT} --socket=socket --mysqlx=OFF --skip-name-resolve --report-host={name}"
            );
            shop.server(name, &script)
        };
        let (mysql, host) = (program(Tool::Mysql), &shop.service_ip);
        let client = format!("{mysql} --no-defaults --skip-reconnect --unbuffered -N -h {host} -P {PORT} -u shop");
        shop.replace(server, &afresh(&client), &format!("exec {client}"), "select @@report_host;").await;
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn redis() {
    isolated(async |node| {
        let shop = Shop::open(node, "redis").await;
        let redis = format!("exec {} --port {PORT} --protected-mode no --save ''", program(Tool::RedisServer));
        let server = |name: &str| shop.server(name, &format!("{redis} --dbfilename {name}"));
        let client = format!("{} --csv -h {} -p {PORT}", program(Tool::RedisCli), shop.service_ip);
        shop.replace(server, &afresh(&client), &format!("exec {client}"), "config get dbfilename").await;
    });
}
