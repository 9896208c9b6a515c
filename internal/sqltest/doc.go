// Package sqltest tests package oncesql on SQLite, PostgreSQL and MariaDB. It is a module of its
// own, so that users' builds do not get the drivers. The tests start their own servers.
package sqltest
