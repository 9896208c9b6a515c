// Package onceward makes a retried operation happen once, and gives the retry
// the first answer. It keeps its records in one file and needs no server.
package onceward
