// Checks a bundle's checkpoint and inclusion proofs with Go's own note and tlog packages.
//
// It reads {"key", "note", "records": [{"index", "data", "proof"}]} on stdin, with bytes in
// base64. test_go_verifier.py copies the two packages from the Go toolchain to beside this file.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"verifier/note"
	"verifier/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	var input struct {
		Key, Note string
		Records   []struct {
			Index int64
			Data  []byte
			Proof tlog.RecordProof
		}
	}
	must(0, json.NewDecoder(os.Stdin).Decode(&input))
	verifier := must(note.NewVerifier(input.Key))
	signed := must(note.Open([]byte(input.Note), note.VerifierList(verifier)))
	// tlog.ParseTree accepts only the origin of Go's checksum database.
	lines := strings.Split(signed.Text, "\n")
	if lines[0] != verifier.Name() {
		log.Fatal("the origin is not the key's name")
	}
	size, root := must(strconv.ParseInt(lines[1], 10, 64)), must(tlog.ParseHash(lines[2]))
	for _, record := range input.Records {
		leaf := tlog.RecordHash(record.Data)
		must(0, tlog.CheckRecord(record.Proof, size, root, record.Index, leaf))
	}
	fmt.Println(len(input.Records), "of", size)
}
