package onceward_test

import (
	"fmt"
	"log"

	"github.com/onceward/onceward"
)

func ExampleFingerprintJSON() {
	var none onceward.JSONRules
	first := onceward.FingerprintJSON([]byte(`{"amount":10,"to":"acme"}`), none)
	retry := onceward.FingerprintJSON([]byte(`{"to": "acme", "amount": 10.0}`), none)
	other := onceward.FingerprintJSON([]byte(`{"amount":11,"to":"acme"}`), none)
	fmt.Println(first.Equal(retry), first.Equal(other))
	// Output: true false
}

func ExampleNewJSONRules() {
	rules, err := onceward.NewJSONRules([]string{"/sent_at"}, map[string]string{"/currency": `"usd"`})
	if err != nil {
		log.Fatal(err)
	}
	first := onceward.FingerprintJSON([]byte(`{"amount":10,"sent_at":"09:00"}`), rules)
	retry := onceward.FingerprintJSON([]byte(`{"amount":10,"sent_at":"09:05","currency":"usd"}`), rules)
	fmt.Println(first.Equal(retry))
	// Output: true
}

func ExampleFingerprintValue() {
	type charge struct {
		Amount int64 `json:"amount"`
	}
	f, err := onceward.FingerprintValue(charge{Amount: 10}, onceward.JSONRules{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(f.Equal(onceward.FingerprintJSON([]byte(`{"amount":10}`), onceward.JSONRules{})))
	// Output: true
}

func ExampleFingerprintParts() {
	cancel := func(path, query string) onceward.Fingerprint {
		return onceward.FingerprintParts(
			onceward.Part{Name: "path", Fingerprint: onceward.FingerprintBytes([]byte(path))},
			onceward.Part{Name: "query", Fingerprint: onceward.FingerprintForm(query)},
		)
	}
	first := cancel("/orders/1/cancel", "notify=1&refund=1")
	fmt.Println(first.Equal(cancel("/orders/1/cancel", "refund=1&notify=1")))
	fmt.Println(first.Equal(cancel("/orders/2/cancel", "notify=1&refund=1")))
	// Output:
	// true
	// false
}
