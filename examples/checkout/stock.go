package main

import (
	"fmt"
	"strconv"

	"github.com/onceward/onceward"
)

// openingStock is what the shop has of each item before its first order.
var openingStock = map[string]int{"teapot": 10}

// addStock changes an item's stock, and returns what is left.
func addStock(tx *onceward.Tx, item string, n int) (left int, err error) {
	left, err = stockOf(tx, item)
	if err != nil {
		return 0, err
	}
	left += n
	if left < 0 {
		return 0, onceward.Final(fmt.Errorf("%q is out of stock", item))
	}
	return left, tx.Data().Put([]byte(item), []byte(strconv.Itoa(left)))
}

func stockOf(tx *onceward.Tx, item string) (int, error) {
	stored := tx.Data().Get([]byte(item))
	if stored == nil {
		return openingStock[item], nil
	}
	return strconv.Atoi(string(stored))
}
